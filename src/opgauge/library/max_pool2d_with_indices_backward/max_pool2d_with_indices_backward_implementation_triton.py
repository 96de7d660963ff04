# mypy: disable-error-code="assignment"
"""This kernel computes max pooling's backward pass as a gather, in one pass and with no atomics.

A thread owns about 8 rows of one column of the result. It loads the index and the gradient of each window that touches
them once, and adds the gradient to the element that the index names. The rows are a whole number of strides, so which
windows cover which of them is known at compile time.

It reads the output's gradient and the indices from memory once, and writes the input's gradient once.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import index_type
from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import empty_image
from .._common.replay import replayed
from .._common.sizes import Extents, ceil_div
from .._pooling.columns import (
    THREADS,
    cover,
    is_inside,
    locate,
    pixel_at,
    require_few_columns,
    safe_offsets,
    strides_of,
)
from .._pooling.windows import axes_of, pair

USUAL_ROWS, MOST_ROWS = 8, 32
# A thread's loads are written out one by one, up to this many. Past it, the rows are a loop.
MOST_LOADS = 64


@triton.jit(
    do_not_specialize=["height", "width", "windows_down", "windows_across", "last_band"],
    do_not_specialize_on_alignment=["grad", "indices"],
)
def _max_pool_backward(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, height: tl.tensor, width: tl.tensor, windows_down: tl.tensor,
    windows_across: tl.tensor, last_band: tl.tensor, sizes: tl.tuple, out_strides: tl.tuple, grad_strides: tl.tuple,
    index_strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr, UNROLL: tl.constexpr,
    SAFE_DOWN: tl.constexpr, SAFE_ACROSS: tl.constexpr, SAFE_ROWS: tl.constexpr, THREADS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's reach, stride and padding, and the first and last window of a thread.

    The last band starts `last_band` strides down.
    """
    image, channel, band, column = locate(tl.program_id(0), sizes, THREADS, INDEX)
    start = tl.minimum(band * (ROWS // DOWN[1]), last_band)
    top, left = start + DOWN[2] // DOWN[1], (column + ACROSS[2]) // ACROSS[1]
    grad = pixel_at(grad, grad_strides, image, channel, top, left)
    indices = pixel_at(indices, index_strides, image, channel, top, left)
    own = start * DOWN[1] * width + column
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros(column.shape, tl.float32),)

    for i in tl.range(DOWN[3], DOWN[4] + 1, loop_unroll_factor=UNROLL):
        is_row = is_inside(top, i, windows_down, SAFE_DOWN)
        grad_line = grad + tl.cast(i, INDEX) * extent(grad_strides[2])
        index_line = indices + tl.cast(i, INDEX) * extent(index_strides[2])
        for j in tl.static_range(tl.constexpr(ACROSS[3]), tl.constexpr(ACROSS[4] + 1)):
            is_window = is_row & is_inside(left, j, windows_across, SAFE_ACROSS)
            value = tl.load(grad_line + tl.cast(j, INDEX) * extent(grad_strides[3]), mask=is_window, other=0.0)
            index = tl.load(index_line + tl.cast(j, INDEX) * extent(index_strides[3]), mask=is_window).to(INDEX)
            new_sums = ()
            for h in tl.static_range(ROWS):
                tap = tl.zeros_like(left) + (DOWN[2] % DOWN[1] + h - i * DOWN[1])
                is_named = (tap >= 0) & (tap < DOWN[0]) & (index == own + h * width)
                new_sums += (tl.where(is_named, sums[h] + value.to(tl.float32), sums[h]),)
            sums = new_sums

    out = pixel_at(out, out_strides, image, channel, start * DOWN[1], column)
    for h in tl.static_range(ROWS):
        is_own = is_inside(start * DOWN[1], h, height, SAFE_ROWS)
        tl.store(out + tl.cast(h, INDEX) * extent(out_strides[2]), sums[h], mask=is_own)


@per_layout
def _plan(
    out: Tensor, grad: Tensor, indices: Tensor, window: Extents, stride: Extents, padding: Extents, dilation: Extents,
    ceil_mode: bool,
) -> Launch:  # fmt: skip
    require_float32_sums(grad)
    if grad.dtype != out.dtype or indices.dtype != torch.int64:
        raise RuntimeError("the gradient must have the input's dtype, and the indices must be int64")
    down, across = axes_of(out, window, stride, padding, dilation, ceil_mode, grad, indices)
    if down.stride > MOST_ROWS:
        raise NotImplementedError(f"a stride of over {MOST_ROWS} is left to ATen")
    first, last = across.touching(1)
    require_few_columns(last - first + 1)
    fitting = MOST_LOADS // (2 * (last - first + 1)) + down.touching(down.stride)[0]
    usual, strides = ceil_div(USUAL_ROWS, down.stride), ceil_div(down.size, down.stride)
    bands = ceil_div(strides, min(fitting, usual) if fitting > 0 else usual)
    rows, last_band = down.stride * ceil_div(strides, bands), strides - ceil_div(strides, bands)
    top, bottom = down.touching(rows)
    loads, highest = 2 * (bottom - top + 1) * (last - first + 1), down.padding // down.stride
    leftmost, rightmost = ((each + across.padding) // across.stride for each in (0, across.size - 1))
    blocks, sizes = cover(out, bands)
    return Launch(
        _max_pool_backward, blocks, down.size, across.size, down.windows, across.windows, last_band, sizes,
        *map(strides_of, (out, grad, indices)), (down.reach, down.stride, down.padding, top, bottom),
        (across.reach, across.stride, across.padding, first, last), rows,
        bottom - top + 1 if loads <= MOST_LOADS else 1,
        safe_offsets(highest, highest + last_band, range(top, bottom + 1), down.windows),
        safe_offsets(leftmost, rightmost, range(first, last + 1), across.windows),
        safe_offsets(0, last_band * down.stride, range(rows), down.size), THREADS, index_type(out, grad, indices),
        warps=THREADS // 32,
    )  # fmt: skip


@replayed
def max_pool2d_with_indices_backward_kernel_impl(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    out = empty_image(self)
    launch = _plan(out, grad_output, indices, pair(kernel_size), pair(stride), pair(padding), pair(dilation), ceil_mode)
    if out.numel():
        launch(out, grad_output, indices)
    return out
