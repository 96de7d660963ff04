"""This kernel computes both passes of batch norm, a residual connection and ReLU on a channels-last image.

The forward pass reads the input twice and the residual once, and writes the output and one bit for each element. The
backward pass reads those bits, a gradient twice and the input twice, and writes two gradients. The algorithm is in
`_norms/channels_last.py`.
"""

from torch import Tensor

from .._norms.channels_last import RELU
from .._norms.fused_batch_norm import fused_batch_norm


def batch_norm_add_relu_kernel_impl(
    x: Tensor, residual: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    return fused_batch_norm(x, residual, running_mean, running_var, weight, bias, momentum, eps, RELU.value)
