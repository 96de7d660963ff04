# mypy: disable-error-code="assignment"
"""This kernel computes average pooling in one pass.

A thread computes up to 8 rows of one column. It sums each input row under its windows once, and adds that sum to every
window that has the row. A 3x3 window thus costs under 4 loads for each result, and not 9.

It reads the input from memory once, and writes the output once.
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
from .._pooling.columns import THREADS, is_inside, locate, pixel_at, share, strides_of
from .._pooling.forward import bands_of
from .._pooling.windows import axes_of, pair


@triton.jit(do_not_specialize=["height", "width", "out_height"], do_not_specialize_on_alignment=["source"])
def _avg_pool(
    out: tl.tensor, source: tl.tensor, scale: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    ROWS: tl.constexpr, SOURCE_ROWS: tl.constexpr, UNROLL: tl.constexpr, SAFE_ROWS: tl.constexpr,
    SAFE_COLUMNS: tl.constexpr, VARIES: tl.constexpr, COUNTS_PADDING: tl.constexpr, THREADS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's taps, stride and padding. Sums are times `scale`, unless that `VARIES`."""
    image, channel, band, column = locate(tl.program_id(0), sizes, THREADS, INDEX)
    first_row = tl.minimum(band * ROWS, out_height - ROWS)
    top, left = first_row * DOWN[1] - DOWN[2], column * ACROSS[1] - ACROSS[2]
    source = pixel_at(source, strides, image, channel, top, left)
    nothing = tl.zeros(column.shape, tl.float32)
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (nothing,)

    for i in tl.range(SOURCE_ROWS, loop_unroll_factor=UNROLL):
        is_row = is_inside(top, i, height, SAFE_ROWS)
        line, total = source + tl.cast(i, INDEX) * extent(strides[2]), nothing
        for j in tl.static_range(tl.constexpr(ACROSS[0])):
            is_pixel = is_row & is_inside(left, j, width, SAFE_COLUMNS)
            total += tl.load(line + tl.cast(j, INDEX) * extent(strides[3]), mask=is_pixel, other=0.0).to(tl.float32)
        new_sums = ()
        for h in tl.static_range(ROWS):
            tap = tl.zeros_like(left) + (i - h * DOWN[1])
            new_sums += (tl.where((tap >= 0) & (tap < DOWN[0]), sums[h] + total, sums[h]),)
        sums = new_sums

    out = pixel_at(out, out_strides, image, channel, first_row, column)
    for h in tl.static_range(ROWS):
        if VARIES:
            scale = share(first_row + h, height, DOWN, COUNTS_PADDING) * share(column, width, ACROSS, COUNTS_PADDING)
        tl.store(out + tl.cast(h, INDEX) * extent(out_strides[2]), sums[h] * scale)


@per_layout
def _plan(
    source: Tensor, window: Extents, stride: Extents, padding: Extents, ceil_mode: bool, counts_padding: bool,
    divisor: int | None,
) -> tuple[Extents, Extents, Launch]:  # fmt: skip
    require_float32_sums(source)
    if divisor == 0:
        raise RuntimeError("the divisor must not be zero")
    down, across = axes_of(source, window, stride, padding, [1], ceil_mode)
    shape = (*source.shape[:-2], down.windows, across.windows)
    out = torch.empty(shape, device="meta", memory_format=memory_format(source))
    blocks, sizes, *band = bands_of(out, down, across, source.device)
    varies = divisor is None and not (down.is_even(counts_padding) and across.is_even(counts_padding))
    launch = Launch(
        _avg_pool, blocks, 1 / (divisor or down.taps * across.taps), down.size, across.size, down.windows, sizes,
        strides_of(out), strides_of(source), down.constants, across.constants, *band, varies, varies and counts_padding,
        THREADS, index_type(out, source), warps=THREADS // 32,
    )  # fmt: skip
    return shape, out.stride(), launch


@replayed
def avg_pool2d_kernel_impl(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = pair(kernel_size), pair(stride), pair(padding)
    shape, strides, launch = _plan(self, *windows, ceil_mode, count_include_pad, divisor_override)
    out = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
    if out.numel():
        launch(out, self)
    return out
