"""Liger's cross-entropy with a cap. Its forward pass also computes the gradient, so compare the sum of both passes."""

import torch
from liger_kernel.transformers.functional import liger_cross_entropy


def softcapped_cross_entropy_kernel_impl(logits, labels, cap):
    return liger_cross_entropy(logits, labels, softcap=cap, loss_dtype=torch.float32)
