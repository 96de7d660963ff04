"""Puts kernels into PyTorch's dispatcher. Importing this package does not import torch; its modules do."""
