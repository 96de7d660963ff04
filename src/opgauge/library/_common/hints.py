"""A hint is a size or a stride that is passed at run time, with only its alignment compiled in.

The compiler needs the alignment in order to vectorize. Left to itself, Triton notices only ones and multiples of 16,
and compiles anew for each pattern of those. The host makes a hint with `hinted`, and the kernel gets the number back
with `extent`.
"""

import math
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

Hinted = tuple[Any, Any]


def hinted(value: int, vector: int = 1) -> Hinted:
    """Makes a hint that compiles in whether the value is 1, and its common factor with `vector`.

    The remaining factor is encoded as an odd number above 1, on which Triton does not specialize.
    """
    if value == 1:
        return tl.constexpr(3), tl.constexpr(1)
    factor = math.gcd(value, vector)
    return 2 * (value // factor) + 1, tl.constexpr(factor)


def all_hinted(values: Iterable[int], vector: int = 1) -> tuple[Hinted, ...]:
    return tuple(hinted(value, vector) for value in values)


@triton.jit
def extent(hint: tl.tuple) -> tl.tensor:
    """Returns the size or stride that a hint stands for."""
    return (hint[0] >> 1) * hint[1]


@triton.jit
def offset_in(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Returns the offset of the element that comes `index`-th, for hinted sizes and strides, outermost first."""
    offset = tl.zeros_like(index)
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % extent(sizes[dim]) * extent(strides[dim])
        index = index // extent(sizes[dim])
    return offset + index * extent(strides[0])
