"""The PyTorch reference for average pooling's backward pass. It spreads the gradient one axis at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.dtypes import widened
from .._common.memory_format import empty_image
from .arguments import Axis, pooling_of


def _spread(grad: Tensor, axis: Axis, averages: bool) -> Tensor:
    """Adds each window's gradient to the elements that it covers, along the last dimension."""
    start = torch.arange(axis.windows, device=grad.device) * axis.stride - axis.padding
    margin = axis.padding if axis.counts_padding else 0
    if averages:
        grad = grad / ((start + axis.window).clamp_max(axis.size + margin) - start.clamp_min(-margin))
    padded = grad.new_zeros((*grad.shape[:-1], axis.padding + axis.size + axis.windows * axis.stride + axis.window))
    for tap in range(axis.window):
        padded[..., tap :: axis.stride][..., : axis.windows] += grad
    return padded[..., axis.padding : axis.padding + axis.size]


def avg_pool2d_backward_kernel_impl(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    down, across, divisor = pooling_of(
        grad_output, self, kernel_size, stride, padding, count_include_pad, divisor_override
    )
    spread = _spread(_spread(widened(grad_output), across, divisor is None).mT, down, divisor is None).mT
    return empty_image(self).copy_(spread / (divisor or 1))
