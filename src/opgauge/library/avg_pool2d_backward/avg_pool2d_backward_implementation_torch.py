"""The PyTorch reference for average pooling's backward pass. It spreads the gradient one axis at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.dtypes import widened
from .._common.memory_format import empty_image
from .._pooling.windows import Axis, axes_of


def _spread(grad: Tensor, axis: Axis, averages: bool, counts_padding: bool) -> Tensor:
    """Adds each window's gradient to the elements that it covers, along the last dimension."""
    start = torch.arange(axis.windows, device=grad.device) * axis.stride - axis.padding
    margin = axis.padding if counts_padding else 0
    if averages:
        grad = grad / ((start + axis.taps).clamp_max(axis.size + margin) - start.clamp_min(-margin))
    padded = grad.new_zeros((*grad.shape[:-1], axis.padding + axis.size + axis.windows * axis.stride + axis.taps))
    for tap in range(axis.taps):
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
    if divisor_override == 0:
        raise RuntimeError("the divisor must not be zero")
    down, across = axes_of(self, kernel_size, stride, padding, [1], ceil_mode, grad_output)
    spread = widened(grad_output)
    for axis in (across, down):
        spread = _spread(spread, axis, divisor_override is None, count_include_pad).mT
    return empty_image(self).copy_(spread / (divisor_override or 1))
