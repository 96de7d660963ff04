# mypy: disable-error-code="assignment"
"""This kernel computes the backward pass of bilinear resizing as a gather, in one pass and with no atomics.

A thread owns a band of rows of one column of the result, in a few planes. It works out once which columns of the
gradient were interpolated from its column, and with which weights. It then walks down the gradient, sums each row
across those columns, and shares the sum between the two rows that it came from. A row is stored when the walk has
passed it. All of a block's threads have the same band, so they never diverge. Positions are computed in float32, by
ATen's formula.

It reads the output's gradient from memory once, and writes the input's gradient once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import index_type
from .._common.division import as_divisor, divide
from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import memory_format
from .._common.sizes import Extents, ceil_div
from .columns import THREADS, cover, each_thread, locate, pixel_at, require_few_columns, strides_of

# The most rows of a band. Each band also reads a few rows of its neighbours'.
MOST_ROWS = 32
MOST_PLANES, UNROLL = 2, 2
# Rounding moves a position by less than this. `_first_reader` is at most `EARLY` positions too early.
ROUNDING, EARLY = 0.01, tl.constexpr(2)


@triton.jit
def _neighbours(position: tl.tensor, scale: tl.tensor, size: tl.tensor, ALIGNS: tl.constexpr) -> tl.tuple:
    """Returns the two elements of the input from which this one of the output came, and the second's weight."""
    source = position.to(tl.float32) * scale if ALIGNS else tl.maximum((position + 0.5) * scale - 0.5, 0.0)
    first = source.to(position.dtype)
    return first, tl.minimum(first + 1, size - 1), source - first.to(tl.float32)


@triton.jit
def _first_reader(element: tl.tensor, inverse: tl.tensor, ALIGNS: tl.constexpr) -> tl.tensor:
    """Returns a position of the output that is not past the first one to read this element of the input."""
    position = (element - 1).to(tl.float32) * inverse if ALIGNS else (element - 0.5) * inverse - 0.5
    return tl.where(element > 1, tl.maximum(position, 0.0).to(element.dtype), 0)


@triton.jit
def _step(
    end: tl.tensor, row: tl.tensor, upper: tl.tensor, lower: tl.tensor, out: tl.tensor, stride: tl.tensor,
    top: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Leaves `row` if it is before `end`, and stores its sum, `upper`, unless it is above `top`."""
    moves = row < end
    tl.store(out + row * stride, upper, mask=tl.where(moves, row, -1) + tl.zeros(out.shape, row.dtype) >= top)
    return row + moves.to(row.dtype), tl.where(moves, lower, upper), tl.where(moves, 0.0, lower)


@triton.jit(
    do_not_specialize=["height", "width", "grad_height", "grad_width", "rows", "grad_rows"],
    do_not_specialize_on_alignment=["grad"],
)
def _bilinear_backward(
    out: tl.tensor, grad: tl.tensor, height: tl.tensor, width: tl.tensor, grad_height: tl.tensor, grad_width: tl.tensor,
    rows: tl.tensor, grad_rows: tl.tensor, down: tl.tensor, down_inverse: tl.tensor, across: tl.tensor,
    across_inverse: tl.tensor, bands: tl.tuple, sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple,
    ALIGNS: tl.constexpr, SKIPS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr, THREADS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """For its `rows`, a thread reads `grad_rows` by `COLUMNS` of the gradient. `down` and `across` are the scales.

    With `SKIPS`, neighbouring rows of the gradient may come from rows that are further apart.
    """
    block, band = divide(tl.program_id(0).to(INDEX), bands)
    image, channel, _, column = locate(block, sizes, THREADS, INDEX)
    left = _first_reader(column, across_inverse, ALIGNS)
    for _ in tl.static_range(EARLY):
        left += (_neighbours(left, across, width, ALIGNS)[1] < column).to(INDEX)
    # Every load then lies inside the gradient, and needs no mask.
    left = tl.minimum(left, grad_width - COLUMNS)
    is_read, weights = (), ()
    for j in tl.static_range(COLUMNS):
        first, second, weight = _neighbours(left + j, across, width, ALIGNS)
        is_read += ((first == column) | (second == column),)
        weights += (tl.where(first == column, 1 - weight, 0.0) + tl.where(second == column, weight, 0.0),)

    top, bottom = band * rows, tl.minimum((band + 1) * rows, height)
    begin = _first_reader(top, down_inverse, ALIGNS)
    grad, out = pixel_at(grad, strides, image, channel, 0, left), pixel_at(out, out_strides, image, channel, 0, column)
    row = tl.minimum(_neighbours(begin, down, height, ALIGNS)[0], top)
    upper, lower = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for start in range(begin, tl.minimum(begin + grad_rows, grad_height), UNROLL):
        totals = ()
        for i in tl.static_range(UNROLL):
            line = grad + tl.minimum(start + i, grad_height - 1).to(INDEX) * extent(strides[2])
            total = tl.zeros(column.shape, tl.float32)
            for j in tl.static_range(COLUMNS):
                value = tl.load(line + tl.cast(j, INDEX) * extent(strides[3])).to(tl.float32)
                total = tl.where(is_read[j], total + value * weights[j], total)
            totals += (total,)
        for i in tl.static_range(UNROLL):
            position = tl.minimum(start + i, grad_height - 1).to(INDEX)
            above, below, share = _neighbours(position, down, height, ALIGNS)
            # What is added at `bottom` is never stored.
            end = tl.minimum(above, bottom)
            total = totals[i] if i == 0 else tl.where(position == start + i, totals[i], 0.0)
            row, upper, lower = _step(end, row, upper, lower, out, extent(out_strides[2]), top)
            if SKIPS:
                while row < end:
                    row, upper, lower = _step(end, row, upper, lower, out, extent(out_strides[2]), top)
            upper += total * (1 - share)
            upper = tl.where(below == above, upper + total * share, upper)
            lower += total * share
    while row < bottom:
        row, upper, lower = _step(bottom, row, upper, lower, out, extent(out_strides[2]), top)


class _Axis(NamedTuple):
    """An axis has `resized` elements in the output, and the output's element `i` lies near `i * scale` in the input."""

    resized: int
    scale: float

    @property
    def inverse(self) -> float:
        return 1 / self.scale if self.scale else 0.0

    def readers(self, elements: int) -> int:
        """Returns how many positions, from the first that does, include all that read this many neighbours."""
        if not self.scale:
            return self.resized
        # The positions that lie before the input's first element read its second too, with a weight of zero.
        at_the_start = math.floor((elements + 1.5) * self.inverse - 0.5) + 1
        return min(max(math.floor((elements + 1) * self.inverse + ROUNDING) + 1, at_the_start), self.resized)


def _axis(size: int, resized: int, aligns: bool, factor: float | None) -> _Axis:
    if aligns:
        scale = (size - 1) / (resized - 1) if resized > 1 else 0.0
    else:
        scale = 1 / factor if factor is not None and factor > 0 else size / resized
    # ATen's backends treat both of these each in its own way.
    if size == resized or (not aligns and (resized - 0.5) * scale > size + 0.25):
        raise NotImplementedError("an axis that keeps its size, or whose scale does not fit its sizes, is left to ATen")
    return _Axis(resized, scale)


@per_layout
def _plan(
    grad: Tensor, resized: Extents, shape: Extents, aligns: bool, factors: tuple[float | None, ...]
) -> tuple[Extents, Launch]:
    require_float32_sums(grad)
    if len(shape) != 4 or len(resized) != 2 or grad.shape != (*shape[:2], *resized) or min(*shape[2:], *resized) < 1:
        raise RuntimeError(f"a gradient of {list(grad.shape)} does not fit resizing {list(shape)} to {list(resized)}")
    down, across = map(_axis, shape[2:], resized, [aligns] * 2, factors)
    require_few_columns(columns := across.readers(1))
    out = torch.empty(shape, device="meta", memory_format=memory_format(grad))
    bands = ceil_div(shape[2], min(each_thread(out.numel(), grad.device), MOST_ROWS))
    rows = ceil_div(shape[2], bands)
    blocks, sizes = cover(out, 1, min(MOST_PLANES, each_thread(out.numel() // rows, grad.device)))
    return out.stride(), Launch(
        _bilinear_backward, blocks * bands, *shape[2:], *resized, rows, down.readers(rows) + EARLY.value, down.scale,
        down.inverse, across.scale, across.inverse, as_divisor(bands), sizes, strides_of(out), strides_of(grad), aligns,
        down.scale > 1 - ROUNDING, columns, UNROLL, THREADS, index_type(out, grad), warps=THREADS // 32,
    )  # fmt: skip


def bilinear_backward(
    grad: Tensor, resized: Sequence[int], shape: Sequence[int], aligns: bool, factors: Sequence[float | None]
) -> Tensor:
    strides, launch = _plan(grad, tuple(resized), tuple(shape), aligns, tuple(factors))
    out = torch.empty_strided(shape, strides, dtype=grad.dtype, device=grad.device)
    if out.numel():
        launch(out, grad)
    return out
