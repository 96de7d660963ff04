"""This kernel computes layer norm in one pass, taking each row's mean and then its variance from registers.

Each block holds a tile of whole rows: about 1,024 elements, or one row of up to 16,384. It reads the input once, and
writes the output once, with two statistics for each row.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.dtypes import dense, require_float32_sums, statistics_dtype
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._norms.rows import as_rows, locate_tile, offsets, plan_rows, row_starts

TILE = 1024
PER_THREAD = 32


@triton.jit
def _layer_norm(
    out: tl.tensor, means: tl.tensor, rstds: tl.tensor, source: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    eps: tl.tensor, shape: tl.tuple, views: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    plane, row = locate_tile(tl.program_id(0).to(INDEX), shape, HEIGHT)
    column, length = tl.arange(0, WIDTH)[None, :].to(INDEX), extent(shape[2])
    is_row, in_row = row < extent(shape[1]), column < length
    x = tl.load(source + offsets(views[1], shape, plane, row, column), mask=is_row & in_row, other=0.0).to(tl.float32)
    # The parameters are loaded before the sums, so that all the loads are in flight together. They are loaded as a
    # whole tile, or the compiler would convert the input to their layout.
    spread = column + tl.zeros_like(row)
    scale = 1.0 if weight is None else tl.load(weight + spread, mask=in_row).to(tl.float32)
    shift = 0.0 if bias is None else tl.load(bias + spread, mask=in_row).to(tl.float32)
    mean = tl.sum(x, 1, keep_dims=True) / length
    centred = tl.where(in_row, x - mean, 0.0)
    rstd = 1 / tl.sqrt_rn(tl.sum(centred * centred, 1, keep_dims=True) / length + eps)
    tl.store(out + offsets(views[0], shape, plane, row, column), centred * rstd * scale + shift, mask=is_row & in_row)
    number = row_starts(views[2], shape, plane, row)
    tl.store(means + number, mean, mask=is_row)
    tl.store(rstds + number, rstd, mask=is_row)


@per_layout
def _plan(out: Tensor, source: Tensor) -> Launch:
    rows = plan_rows(-1, [out, source], tile=TILE, per_thread=PER_THREAD)
    return Launch(
        _layer_norm, rows.tiles, rows.shape, rows.views, rows.height, rows.width, rows.index, warps=rows.warps
    )


@replayed
def native_layer_norm_kernel_impl(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    require_float32_sums(input, weight, bias)
    dims, source = len(normalized_shape), as_rows(input, normalized_shape, weight, bias)
    out = torch.empty_like(input, memory_format=torch.contiguous_format)
    shape, dtype = input.shape[:-dims] + (1,) * dims, statistics_dtype(input, weight, bias)
    mean = input.new_empty(shape, dtype=dtype)
    rstd = torch.empty_like(mean)
    if out.numel():
        _plan(as_rows(out, normalized_shape), source)(out, mean, rstd, source, dense(weight), dense(bias), float(eps))
    return out, mean, rstd
