"""Stand-ins for operators that old traces record but PyTorch has since dropped. Each calls its successor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _nearest_backward(grad_output: Tensor, output_size: Any, input_size: list[int], scale_factors: Any) -> Any:
    size = output_size or grad_output.shape[2:]
    return aten.upsample_nearest2d_backward(grad_output, size, input_size, *scale_factors or ())


def _bilinear_backward(
    grad_output: Tensor, output_size: Any, input_size: list[int], align_corners: bool, scale_factors: Any
) -> Any:
    size = output_size or grad_output.shape[2:]
    return aten.upsample_bilinear2d_backward(grad_output, size, input_size, align_corners, *scale_factors or ())


def _col2im_backward(grad_output: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    return aten.im2col(grad_output, kernel_size, dilation, padding, stride)


def _im2col_backward(
    grad_output: Tensor, input_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    return aten.col2im(grad_output, input_size, kernel_size, dilation, padding, stride)


# For each dropped operator: its stand-in, and its successor's name in the dispatcher.
DROPPED: dict[str, tuple[Callable[..., Any], str]] = {
    "aten.upsample_nearest2d_backward.vec": (_nearest_backward, "aten::upsample_nearest2d_backward"),
    "aten.upsample_bilinear2d_backward.vec": (_bilinear_backward, "aten::upsample_bilinear2d_backward"),
    "aten.col2im_backward.default": (_col2im_backward, "aten::im2col"),
    "aten.im2col_backward.default": (_im2col_backward, "aten::col2im"),
}
