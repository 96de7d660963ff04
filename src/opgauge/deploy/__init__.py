"""Puts kernels into a running model. Importing this package does not import torch; its modules do."""
