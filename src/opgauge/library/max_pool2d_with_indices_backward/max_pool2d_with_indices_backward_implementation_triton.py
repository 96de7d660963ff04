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

from .._common.addressing import index_type, is_below
from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import empty_image
from .._common.sizes import Extents, ceil_div
from .._pooling.columns import MOST_LOADS, THREADS, cover, locate, pixel_at, require_few_columns, strides_of
from .._pooling.windows import axes_of, pair

LEAST_ROWS, MOST_ROWS = 8, 32


@triton.jit(
    do_not_specialize=["height", "width", "windows_down", "windows_across"],
    do_not_specialize_on_alignment=["grad", "indices"],
)
def _max_pool_backward(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, height: tl.tensor, width: tl.tensor, windows_down: tl.tensor,
    windows_across: tl.tensor, sizes: tl.tuple, out_strides: tl.tuple, grad_strides: tl.tuple, index_strides: tl.tuple,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr, UNROLL: tl.constexpr, THREADS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's reach, stride and padding, and the first and last window of a thread."""
    has_work, image, channel, band, column = locate(sizes, THREADS, INDEX)
    top, left = band * (ROWS // DOWN[1]) + DOWN[2] // DOWN[1], (column + ACROSS[2]) // ACROSS[1]
    grad = pixel_at(grad, grad_strides, image, channel, top, left)
    indices = pixel_at(indices, index_strides, image, channel, top, left)
    own = band * ROWS * width + column
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((THREADS,), tl.float32),)

    for i in tl.range(DOWN[3], DOWN[4] + 1, loop_unroll_factor=UNROLL):
        is_row = has_work & is_below(top + i, windows_down)
        grad_line = grad + tl.cast(i, INDEX) * extent(grad_strides[2])
        index_line = indices + tl.cast(i, INDEX) * extent(index_strides[2])
        for j in tl.static_range(tl.constexpr(ACROSS[3]), tl.constexpr(ACROSS[4] + 1)):
            is_window = is_row & is_below(left + j, windows_across)
            value = tl.load(grad_line + tl.cast(j, INDEX) * extent(grad_strides[3]), mask=is_window, other=0.0)
            index = tl.load(index_line + tl.cast(j, INDEX) * extent(index_strides[3]), mask=is_window).to(INDEX)
            new_sums = ()
            for h in tl.static_range(ROWS):
                tap = tl.zeros_like(left) + (DOWN[2] % DOWN[1] + h - i * DOWN[1])
                is_named = (tap >= 0) & (tap < DOWN[0]) & (index == own + h * width)
                new_sums += (tl.where(is_named, sums[h] + value.to(tl.float32), sums[h]),)
            sums = new_sums

    for h in tl.static_range(ROWS):
        row = band * ROWS + h
        tl.store(pixel_at(out, out_strides, image, channel, row, column), sums[h], mask=has_work & (row < height))


@per_layout
def _plan(
    out: Tensor, grad: Tensor, indices: Tensor, window: Extents, stride: Extents, padding: Extents, dilation: Extents,
    ceil_mode: bool,
) -> Launch:  # fmt: skip
    require_float32_sums(grad)
    if grad.dtype != out.dtype or indices.dtype != torch.int64:
        raise RuntimeError("the gradient must have the input's dtype, and the indices must be int64")
    down, across = axes_of(out, window, stride, padding, dilation, ceil_mode, grad, indices)
    rows = down.stride * ceil_div(min(LEAST_ROWS, down.size), down.stride)
    if rows > MOST_ROWS:
        raise NotImplementedError(f"a stride of over {MOST_ROWS} is left to ATen")
    (top, bottom), (first, last) = down.touching(rows), across.touching(1)
    require_few_columns(last - first + 1)
    unroll = bottom - top + 1 if 2 * (bottom - top + 1) * (last - first + 1) <= MOST_LOADS else 1
    blocks, sizes = cover(out, rows)
    return Launch(
        _max_pool_backward, blocks, down.size, across.size, down.windows, across.windows, sizes,
        *map(strides_of, (out, grad, indices)), (down.reach, down.stride, down.padding, top, bottom),
        (across.reach, across.stride, across.padding, first, last), rows, unroll, THREADS,
        index_type(out, grad, indices), warps=THREADS // 32,
    )  # fmt: skip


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
