# mypy: disable-error-code="assignment"
"""This kernel computes the backward pass of bilinear resizing as a gather, in one pass and with no atomics.

A thread owns 4 rows of one column of the result. It works out once which columns of the gradient were interpolated from
its column, and with which weights. It then sums each row of the gradient that is near its rows across those columns,
and shares the sum between the two rows that it came from. Positions are computed in float32, by ATen's formula.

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
from .._common.dtypes import require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import memory_format
from .._common.sizes import Extents, ceil_div
from .columns import MOST_LOADS, THREADS, cover, locate, pixel_at, require_few_columns, strides_of

ROWS = 4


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


@triton.jit(
    do_not_specialize=["height", "width", "grad_height", "grad_width", "grad_rows"],
    do_not_specialize_on_alignment=["grad"],
)
def _bilinear_backward(
    out: tl.tensor, grad: tl.tensor, height: tl.tensor, width: tl.tensor, grad_height: tl.tensor, grad_width: tl.tensor,
    grad_rows: tl.tensor, down: tl.tensor, down_inverse: tl.tensor, across: tl.tensor, across_inverse: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, ALIGNS: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, UNROLL: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """A thread reads `grad_rows` by `COLUMNS` of the gradient. `down` and `across` are the scales."""
    has_work, image, channel, band, column = locate(sizes, THREADS, INDEX)
    top, left = _first_reader(band * ROWS, down_inverse, ALIGNS), _first_reader(column, across_inverse, ALIGNS)
    grad = pixel_at(grad, strides, image, channel, top, left)
    is_read, weights, sums = (), (), ()
    for j in tl.static_range(COLUMNS):
        first, second, weight = _neighbours(left + j, across, width, ALIGNS)
        is_read += (has_work & (left + j < grad_width) & ((first == column) | (second == column)),)
        weights += (tl.where(first == column, 1 - weight, 0.0) + tl.where(second == column, weight, 0.0),)
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((THREADS,), tl.float32),)

    for start in range(0, grad_rows, UNROLL):
        for i in tl.static_range(UNROLL):
            line, total = grad + tl.cast(start + i, INDEX) * extent(strides[2]), tl.zeros((THREADS,), tl.float32)
            for j in tl.static_range(COLUMNS):
                is_pixel = is_read[j] & (top + (start + i) < grad_height)
                value = tl.load(line + tl.cast(j, INDEX) * extent(strides[3]), mask=is_pixel, other=0.0)
                total += value.to(tl.float32) * weights[j]
            first, second, weight = _neighbours(top + (start + i), down, height, ALIGNS)
            new_sums = ()
            for h in tl.static_range(ROWS):
                own = tl.where(first == band * ROWS + h, sums[h] + total * (1 - weight), sums[h])
                new_sums += (tl.where(second == band * ROWS + h, own + total * weight, own),)
            sums = new_sums

    for h in tl.static_range(ROWS):
        row = band * ROWS + h
        tl.store(pixel_at(out, out_strides, image, channel, row, column), sums[h], mask=has_work & (row < height))


class _Axis(NamedTuple):
    """An axis has `resized` elements in the output, and the output's element `i` lies near `i * scale` in the input."""

    resized: int
    scale: float

    @property
    def inverse(self) -> float:
        return 1 / self.scale if self.scale else 0.0

    def readers(self, elements: int) -> int:
        """Returns how many positions, from `_first_reader` on, include all that read this many neighbours."""
        if not self.scale:
            return self.resized
        # The positions that lie before the input's first element read its second too, with a weight of zero.
        at_the_start = math.floor((elements + 1.5) * self.inverse - 0.5) + 1
        return min(max(math.ceil((elements + 1) * self.inverse) + 1, at_the_start), self.resized)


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
    rows, columns = down.readers(ROWS), across.readers(1)
    require_few_columns(columns)
    out = torch.empty(shape, device="meta", memory_format=memory_format(grad))
    blocks, sizes = cover(out, ROWS)
    return out.stride(), Launch(
        _bilinear_backward, blocks, *shape[2:], *resized, rows, down.scale, down.inverse, across.scale, across.inverse,
        sizes, strides_of(out), strides_of(grad), aligns, columns, ROWS,
        ceil_div(rows, ceil_div(rows, MOST_LOADS // columns)), THREADS, index_type(out, grad), warps=THREADS // 32,
    )  # fmt: skip


def bilinear_backward(
    grad: Tensor, resized: Sequence[int], shape: Sequence[int], aligns: bool, factors: Sequence[float | None]
) -> Tensor:
    strides, launch = _plan(grad, tuple(resized), tuple(shape), aligns, tuple(factors))
    out = torch.empty_strided(shape, strides, dtype=grad.dtype, device=grad.device)
    if out.numel():
        launch(out, grad)
    return out
