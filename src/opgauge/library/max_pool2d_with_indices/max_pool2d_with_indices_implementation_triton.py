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

from .._common.addressing import index_type
from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import memory_format
from .._common.replay import replayed
from .._common.sizes import Extents
from .._pooling.columns import THREADS, is_inside, locate, pixel_at, strides_of
from .._pooling.forward import bands_of
from .._pooling.windows import axes_of, pair


@triton.jit
def _first_inside(start: tl.tensor, DILATION: tl.constexpr) -> tl.tensor:
    """Returns a window's first element that is not padding, whose index stands if all are minus infinity."""
    return start + tl.cdiv(tl.maximum(-start, 0), DILATION) * DILATION


@triton.jit(do_not_specialize=["height", "width", "out_height"], do_not_specialize_on_alignment=["source"])
def _max_pool(
    out: tl.tensor, indices: tl.tensor, source: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    ROWS: tl.constexpr, SOURCE_ROWS: tl.constexpr, UNROLL: tl.constexpr, SAFE_ROWS: tl.constexpr,
    SAFE_COLUMNS: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's taps, stride, padding and dilation."""
    image, channel, band, column = locate(tl.program_id(0), sizes, THREADS, INDEX)
    first_row = tl.minimum(band * ROWS, out_height - ROWS)
    top, left = first_row * DOWN[1] - DOWN[2], column * ACROSS[1] - ACROSS[2]
    source, corner = pixel_at(source, strides, image, channel, top, left), top * width + left
    lowest, leftmost = tl.full(column.shape, float("-inf"), tl.float32), _first_inside(left, ACROSS[3]) - left
    maxima, places = (), ()
    for h in tl.static_range(ROWS):
        maxima += (lowest,)
        places += (_first_inside(top + h * DOWN[1], DOWN[3]) * width + left + leftmost,)

    for i in tl.range(SOURCE_ROWS, loop_unroll_factor=UNROLL):
        is_row = is_inside(top, i, height, SAFE_ROWS)
        line = source + tl.cast(i, INDEX) * extent(strides[2])
        best, place = lowest, leftmost
        for j in tl.static_range(tl.constexpr(ACROSS[0])):
            is_pixel = is_row & is_inside(left, j * ACROSS[3], width, SAFE_COLUMNS)
            pointer = line + tl.cast(j * ACROSS[3], INDEX) * extent(strides[3])
            value = tl.load(pointer, mask=is_pixel, other=float("-inf")).to(tl.float32)
            if j == 0:
                best = value
            else:
                wins = (value > best) | (value != value)
                best, place = tl.where(wins, value, best), tl.where(wins, j * ACROSS[3], place)
        place += corner + i * width
        new_maxima, new_places = (), ()
        for h in tl.static_range(ROWS):
            tap = tl.zeros_like(left) + (i - h * DOWN[1])
            wins = (tap >= 0) & (tap < DOWN[0] * DOWN[3]) & (tap % DOWN[3] == 0) & ((best > maxima[h]) | (best != best))
            new_maxima += (tl.where(wins, best, maxima[h]),)
            new_places += (tl.where(wins, place, places[h]),)
        maxima, places = new_maxima, new_places

    at = pixel_at(0, out_strides, image, channel, first_row, column)
    for h in tl.static_range(ROWS):
        tl.store(out + (at + tl.cast(h, INDEX) * extent(out_strides[2])), maxima[h])
        tl.store(indices + (at + tl.cast(h, INDEX) * extent(out_strides[2])), places[h])


@per_layout
def _plan(
    source: Tensor, window: Extents, stride: Extents, padding: Extents, dilation: Extents, ceil_mode: bool
) -> tuple[Extents, Extents, Launch]:
    require_float32_sums(source)
    down, across = axes_of(source, window, stride, padding, dilation, ceil_mode)
    shape = (*source.shape[:-2], down.windows, across.windows)
    out = torch.empty(shape, device="meta", memory_format=memory_format(source))
    blocks, sizes, *band = bands_of(out, down, across, source.device)
    launch = Launch(
        _max_pool, blocks, down.size, across.size, down.windows, sizes, strides_of(out), strides_of(source),
        down.constants, across.constants, *band, THREADS, index_type(out, source), warps=THREADS // 32,
    )  # fmt: skip
    return shape, out.stride(), launch


@replayed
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
