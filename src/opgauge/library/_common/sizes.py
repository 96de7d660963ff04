"""These helpers do arithmetic on shapes and strides, for planning a launch in any language."""

from collections.abc import Sequence
from typing import NamedTuple

Extents = tuple[int, ...]


class LoopNest(NamedTuple):
    """A loop nest visits every element of some tensors.

    `sizes` has each loop's length, outermost first. `strides` has, for each tensor, its stride in each loop.
    """

    sizes: Extents
    strides: tuple[Extents, ...]


def merge_dims(shape: Sequence[int], *strides: Sequence[int]) -> LoopNest:
    """Drops dimensions of one element, and joins neighbours that every operand steps through evenly."""
    dims: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if dims and all(outer == size * inner for outer, inner in zip(dims[-1][1:], steps, strict=True)):
            dims[-1] = (dims[-1][0] * size, *steps)
        else:
            dims.append((size, *steps))
    sizes, *merged = zip(*dims or [(1,) * (1 + len(strides))], strict=True)
    return LoopNest(sizes, tuple(merged))


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(least: int) -> int:
    """Returns the smallest power of two that is at least this number."""
    return 1 << max(least - 1, 0).bit_length()
