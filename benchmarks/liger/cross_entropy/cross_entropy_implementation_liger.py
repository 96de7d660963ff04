"""Liger's cross-entropy. Its forward pass also computes the gradient, so compare the sum of both passes."""

import torch
from liger_kernel.transformers.functional import liger_cross_entropy


def cross_entropy_kernel_impl(logits, labels):
    return liger_cross_entropy(logits, labels, loss_dtype=torch.float32)
