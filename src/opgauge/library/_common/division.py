"""These helpers divide by a number that is known only at run time, with a multiplication and a shift.

A GPU has no integer division, and the compiler's takes about 25 instructions. The method is Granlund and Montgomery's.
"""

from typing import Any

import triton
import triton.language as tl

from .hints import extent, hinted
from .sizes import ceil_div

Divisor = tuple[Any, ...]


def as_divisor(value: int) -> Divisor:
    """Makes a kernel argument that compiles in only whether the value is 1. Its first item is the value's hint."""
    if value == 1:
        return (hinted(1),)
    shift = (value - 1).bit_length()
    # Triton does not specialize on an odd number above 1.
    return hinted(value), ceil_div(2 ** (31 + shift), value) << 7 | shift << 1 | 1


@triton.jit
def divide(number: tl.tensor, by: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Returns the quotient and the remainder of a number that is not negative."""
    if len(by) == 1:
        quotient = number
    elif number.dtype == tl.int64:
        quotient = number // extent(by[0])
    else:
        high = tl.umulhi(number.to(tl.uint32) << 1, (by[1] >> 7).to(tl.uint32))
        quotient = (high >> (by[1] >> 1 & 63).to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * extent(by[0])
