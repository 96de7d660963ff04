"""This is the overload of bilinear resizing's backward pass that older traces hold. `_pooling/bilinear.py` runs it."""

from collections.abc import Sequence

from torch import Tensor

from .._common.replay import replayed
from .._pooling.bilinear import bilinear_backward


@replayed
def upsample_bilinear2d_backward__vec_kernel_impl(
    grad_output: Tensor,
    output_size: Sequence[int] | None,
    input_size: Sequence[int],
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Tensor:
    resized = output_size or grad_output.shape[2:]
    return bilinear_backward(grad_output, resized, input_size, align_corners, scale_factors or (None, None))
