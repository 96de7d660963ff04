# mypy: disable-error-code="assignment"
"""This kernel computes max pooling and the indices of the maxima, in one pass.

A thread computes up to 8 rows of one column. It finds the maximum of each input row under its windows once, and offers
that to every window that has the row. As in ATen, the first of equal maxima wins, and a NaN beats everything before it.

It reads the input from memory once, and writes the output and its 8-byte indices once.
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
from .._common.memory_format import memory_format
from .._common.sizes import Extents
from .._pooling.columns import THREADS, cover, locate, pixel_at, strides_of
from .._pooling.forward import band_of
from .._pooling.windows import axes_of, pair


@triton.jit
def _first_inside(start: tl.tensor, DILATION: tl.constexpr) -> tl.tensor:
    """Returns a window's first element that is not padding, whose index stands if all are minus infinity."""
    return start + tl.cdiv(tl.maximum(-start, 0), DILATION) * DILATION


@triton.jit(do_not_specialize=["height", "width", "out_height"], do_not_specialize_on_alignment=["source"])
def _max_pool(
    out: tl.tensor, indices: tl.tensor, source: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    ROWS: tl.constexpr, SOURCE_ROWS: tl.constexpr, UNROLL: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's taps, stride, padding and dilation."""
    has_work, image, channel, band, column = locate(sizes, THREADS, INDEX)
    top, left = band * (ROWS * DOWN[1]) - DOWN[2], column * ACROSS[1] - ACROSS[2]
    source = pixel_at(source, strides, image, channel, top, left)
    lowest = tl.full((THREADS,), float("-inf"), tl.float32)
    maxima, places = (), ()
    for h in tl.static_range(ROWS):
        maxima += (lowest,)
        places += (_first_inside(top + h * DOWN[1], DOWN[3]) * width + _first_inside(left, ACROSS[3]),)

    for i in tl.range(SOURCE_ROWS, loop_unroll_factor=UNROLL):
        is_row = has_work & is_below(top + i, height)
        line = source + tl.cast(i, INDEX) * extent(strides[2])
        best, place = lowest, tl.zeros_like(left)
        for j in tl.static_range(tl.constexpr(ACROSS[0])):
            is_pixel = is_row & is_below(left + j * ACROSS[3], width)
            value = tl.load(line + tl.cast(j * ACROSS[3], INDEX) * extent(strides[3]), mask=is_pixel).to(tl.float32)
            wins = is_pixel & ((value > best) | (value != value))
            best, place = tl.where(wins, value, best), tl.where(wins, j * ACROSS[3], place)
        place += (top + i) * width + left
        new_maxima, new_places = (), ()
        for h in tl.static_range(ROWS):
            tap = tl.zeros_like(left) + (i - h * DOWN[1])
            wins = (tap >= 0) & (tap < DOWN[0] * DOWN[3]) & (tap % DOWN[3] == 0) & ((best > maxima[h]) | (best != best))
            new_maxima += (tl.where(wins, best, maxima[h]),)
            new_places += (tl.where(wins, place, places[h]),)
        maxima, places = new_maxima, new_places

    for h in tl.static_range(ROWS):
        row = band * ROWS + h
        tl.store(pixel_at(out, out_strides, image, channel, row, column), maxima[h], mask=has_work & (row < out_height))
        tl.store(
            pixel_at(indices, out_strides, image, channel, row, column), places[h], mask=has_work & (row < out_height)
        )


@per_layout
def _plan(
    source: Tensor, window: Extents, stride: Extents, padding: Extents, dilation: Extents, ceil_mode: bool
) -> tuple[Extents, Extents, Launch]:
    require_float32_sums(source)
    down, across = axes_of(source, window, stride, padding, dilation, ceil_mode)
    shape = (*source.shape[:-2], down.windows, across.windows)
    out, band = torch.empty(shape, device="meta", memory_format=memory_format(source)), band_of(down, across)
    blocks, sizes = cover(out, band.rows)
    launch = Launch(
        _max_pool, blocks, down.size, across.size, down.windows, sizes, strides_of(out), strides_of(source),
        down.constants, across.constants, *band, THREADS, index_type(out, source), warps=THREADS // 32,
    )  # fmt: skip
    return shape, out.stride(), launch


def max_pool2d_with_indices_kernel_impl(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    shape, strides, launch = _plan(self, pair(kernel_size), pair(stride), pair(padding), pair(dilation), ceil_mode)
    out = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
    indices = torch.empty_strided(shape, strides, dtype=torch.int64, device=self.device)
    if out.numel():
        launch(out, indices, self)
    return out, indices
