"""This package records a model's operator calls as cases. Only its modules import torch."""
