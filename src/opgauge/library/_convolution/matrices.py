"""These helpers view a batch of images as a matrix of channels by pixels, in whatever layout it has."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._common.addressing import VECTOR_BYTES
from .._common.hints import Hinted, all_hinted, extent, hinted, offset_in
from .._common.sizes import Extents, merge_dims
from .problem import Layout

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Matrix(NamedTuple):
    """A matrix has a stride between its channels, and a loop nest over its pixels.

    `vector` elements lie side by side and aligned: channels if their stride is 1, and otherwise pixels.
    """

    channel_stride: int
    sizes: Extents
    strides: Extents
    vector: int
    # Whether elements are accessed one at a time, by threads that take neighbouring pixels.
    is_scattered: bool

    @classmethod
    def of(
        cls, layout: Layout, channels: int, itemsize: int, *, sizes: Sequence[int] = (), skips: Sequence[int] = (1, 1),
        merges: bool = True,
    ) -> "Matrix":  # fmt: skip
        """Views images whose groups have this many `channels`. It may take `sizes` pixels that are `skips` apart."""
        image, channel, row, column = layout.steps
        sizes = (layout.shape[0], *(sizes or layout.shape[2:]))
        strides: Extents = (image, row * skips[0], column * skips[1])
        if merges:
            sizes, (strides,) = merge_dims(sizes, strides)
        most, vector = VECTOR_BYTES // itemsize, 1
        if channel == 1:
            vector = math.gcd(most, channels, *strides)
        elif merges and strides[-1] == 1:
            vector = math.gcd(most, channel, sizes[-1], *strides[:-1])
        return cls(channel, tuple(sizes), tuple(strides), vector, vector == 1 and (channel != 1 or channels <= most))

    @property
    def pixel_vector(self) -> int:
        return 1 if self.channel_stride == 1 else self.vector

    def hints(self, strides: int = 0, sizes: int = 0) -> tuple[Any, ...]:
        """Returns the matrix for a kernel, with this many of its `strides` and `sizes` compiled in.

        Strides count from the channels' and then outwards, and are compiled in only if the matrix is scattered. An
        element's address is then a constant offset in its instruction. Sizes count outwards, and make divisions cheap.
        """
        steps, count = [self.channel_stride, *reversed(self.strides)], strides * self.is_scattered
        channel, *pixels = tuple(map(fixed, steps[:count])) + all_hinted(steps[count:], self.vector)
        loops = [*all_hinted(self.sizes[:-1]), hinted(self.sizes[-1], self.pixel_vector)]
        loops[len(loops) - sizes :] = map(fixed, self.sizes[len(loops) - sizes :])
        return channel, tuple(loops), tuple(reversed(pixels)), tl.constexpr(self.is_scattered)


def pixels_hint(*matrices: Matrix) -> Hinted:
    return hinted(math.prod(matrices[0].sizes), max(each.pixel_vector for each in matrices))


def fixed(value: int) -> Hinted:
    """Makes a hint that compiles in the whole value."""
    return hinted(1)[0], tl.constexpr(value)


@triton.jit
def tile_at(start: tl.tensor, matrix: tl.tuple, first: tl.tensor, pixel: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the pointers to a tile of these pixels, and of `ROWS` channels from the `first`."""
    by_pixel = start + first * extent(matrix[0]) + offset_in(pixel, matrix[1], matrix[2])
    return by_pixel[None, :] + (tl.arange(0, ROWS) * extent(matrix[0]))[:, None]


@triton.jit
def inside(rows: tl.tensor, is_pixel: tl.tensor, ROWS: tl.constexpr, SCATTERED: tl.constexpr) -> tl.tensor:
    """Masks a tile of which this many `rows` exist."""
    if SCATTERED:
        # This is one comparison for each element, where two masks would take two, or more predicates than there are.
        return tl.arange(0, ROWS)[:, None] < (tl.where(is_pixel, 0, -rows) + rows)[None, :]
    else:
        return (tl.arange(0, ROWS) < rows)[:, None] & is_pixel[None, :]


@triton.jit
def _flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def load_tile(pointers: tl.tensor, mask: tl.tensor, SCATTERED: tl.constexpr) -> tl.tensor:
    if SCATTERED:
        # Where Triton sees nothing contiguous, it may spread a warp down the tile. A flat one leaves it no choice.
        return tl.reshape(tl.load(_flat(pointers), mask=_flat(mask), other=0.0), pointers.shape)
    else:
        return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(pointers: tl.tensor, tile: tl.tensor, mask: tl.tensor, SCATTERED: tl.constexpr) -> None:
    tile = tile.to(pointers.dtype.element_ty)
    if SCATTERED:
        tl.store(_flat(pointers), _flat(tile), mask=_flat(mask))
    else:
        tl.store(pointers, tile, mask=mask)


@triton.jit
def load_channels(
    source: tl.tensor, matrix: tl.tuple, first: tl.tensor, count: tl.tensor, pixel: tl.tensor, is_pixel: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a tile of channels by pixels, which has `count` channels from the `first` and then zeros."""
    return load_tile(tile_at(source, matrix, first, pixel, ROWS), inside(count, is_pixel, ROWS, matrix[3]), matrix[3])


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if IS_INTERPRETED:
        # Triton's interpreter would multiply the bits of bfloat16 values as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)
