"""Sizes and strides that are passed at run time, with just what the compiler needs to vectorise compiled in.

Left to itself, Triton knows only multiples of 16, and compiles anew for each pattern of those.
"""

import math
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

Hinted = tuple[Any, Any]


def hinted(value: int, vector: int = 1) -> Hinted:
    """Compiles in whether it is 1, and its common factor with `vector`. The rest travels as an odd number."""
    if value == 1:
        return tl.constexpr(3), tl.constexpr(1)
    factor = math.gcd(value, vector)
    return 2 * (value // factor) + 1, tl.constexpr(factor)


def all_hinted(values: Iterable[int], vector: int = 1) -> tuple[Hinted, ...]:
    return tuple(hinted(value, vector) for value in values)


@triton.jit
def extent(hint: tl.tuple) -> tl.tensor:
    return (hint[0] >> 1) * hint[1]


@triton.jit
def offset_in(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the element that comes `index`-th lies, for hinted sizes and strides from the outermost in."""
    offset = tl.zeros_like(index)
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % extent(sizes[dim]) * extent(strides[dim])
        index = index // extent(sizes[dim])
    return offset + index * extent(strides[0])
