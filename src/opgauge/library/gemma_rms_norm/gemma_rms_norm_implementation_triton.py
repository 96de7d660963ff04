"""This kernel computes both passes of Gemma's RMS norm, with whole rows in registers.

The forward pass reads the input once and writes the output once. The backward pass reads the gradient and the input
once, and writes the input's gradient once. The code is in `_norms/rms_norm.py`.
"""

from torch import Tensor

from .._norms.rms_norm import rms_norm


def gemma_rms_norm_kernel_impl(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, None, weight, eps, plus_one=True)[0]
