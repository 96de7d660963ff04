"""This kernel computes softmax's backward pass, `y * (g - sum(g * y))`, in one pass.

Each block holds a tile of whole rows in registers: about 1,024 elements, or one row of up to 16,384. It reads the
gradient `g` and the output `y` once, and writes one tensor of their size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._norms.rows import locate_tile, offsets, plan_rows

TILE = 1024
PER_THREAD = 16


@triton.jit
def _softmax_backward(
    out: tl.tensor, grad: tl.tensor, output: tl.tensor, shape: tl.tuple, views: tl.tuple, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    plane, row = locate_tile(tl.program_id(0).to(INDEX), shape, HEIGHT)
    column = tl.arange(0, WIDTH)[None, :].to(INDEX)
    inside = (row < extent(shape[1])) & (column < extent(shape[2]))
    g = tl.load(grad + offsets(views[1], shape, plane, row, column), mask=inside, other=0.0).to(tl.float32)
    y = tl.load(output + offsets(views[2], shape, plane, row, column), mask=inside, other=0.0).to(tl.float32)
    result = y * (g - tl.sum(g * y, 1, keep_dims=True))
    tl.store(out + offsets(views[0], shape, plane, row, column), result, mask=inside)


@per_layout
def _plan(out: Tensor, grad: Tensor, output: Tensor, dim: int) -> Launch:
    require_float32_sums(out, grad, output)
    if grad.shape != output.shape:
        raise NotImplementedError("needs two tensors of one shape")
    rows = plan_rows(dim, [out, grad, output], tile=TILE, per_thread=PER_THREAD)
    return Launch(
        _softmax_backward, rows.tiles, rows.shape, rows.views, rows.height, rows.width, rows.index, warps=rows.warps
    )


@replayed
def _softmax_backward_data_kernel_impl(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    if grad_output.dim() == output.dim() == 0:
        return _softmax_backward_data_kernel_impl(grad_output.view(1), output.view(1), dim, input_dtype).view(())
    is_narrowed = grad_output.dtype is torch.float32 and input_dtype is torch.float16
    dtype = input_dtype if is_narrowed else grad_output.dtype
    out = torch.empty_like(grad_output, dtype=dtype, memory_format=torch.contiguous_format)
    if out.numel():
        _plan(out, grad_output, output, dim)(out, grad_output, output)
    return out
