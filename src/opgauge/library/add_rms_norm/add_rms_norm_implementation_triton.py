"""This kernel computes both passes of a residual connection and its RMS norm, with whole rows in registers.

The forward pass reads two tensors once and writes two. The backward pass reads both gradients and the new residual
once, and writes one gradient, which the two terms share if they have one dtype. The code is in `_norms/rms_norm.py`.
"""

from torch import Tensor

from .._norms.rms_norm import rms_norm


def add_rms_norm_kernel_impl(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, total = rms_norm(x, residual, weight, eps)
    assert total is not None
    return out, total
