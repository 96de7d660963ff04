"""Liger's linear cross-entropy. Its forward pass also computes the gradients, so compare the sum of both passes."""

import torch
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy


def linear_cross_entropy_kernel_impl(hidden, weight, labels):
    # By default it adds up the weight's gradient in bfloat16, chunk by chunk. Its manual advises float32 for accuracy.
    return liger_fused_linear_cross_entropy(hidden, weight, labels, accum_dtype=torch.float32)
