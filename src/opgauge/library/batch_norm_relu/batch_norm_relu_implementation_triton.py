"""This kernel computes both passes of batch norm and ReLU on a channels-last image.

The forward pass reads the input twice and writes the output once. The backward pass reads the gradient and the input
twice, and writes one gradient. The algorithm is in `_norms/channels_last.py`.
"""

from torch import Tensor

from .._norms.channels_last import RELU
from .._norms.fused_batch_norm import fused_batch_norm


def batch_norm_relu_kernel_impl(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    return fused_batch_norm(x, None, running_mean, running_var, weight, bias, momentum, eps, RELU.value)
