"""This is the backward pass of bilinear resizing. `_pooling/bilinear.py` gives the algorithm and the bytes moved."""

from collections.abc import Sequence

from torch import Tensor

from .._common.replay import replayed
from .._pooling.bilinear import bilinear_backward


@replayed
def upsample_bilinear2d_backward_kernel_impl(
    grad_output: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    return bilinear_backward(grad_output, output_size, input_size, align_corners, (scales_h, scales_w))
