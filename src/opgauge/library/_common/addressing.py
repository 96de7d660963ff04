"""These helpers let a kernel address a tensor of any shape and strides, in 16-byte vectors where it can.

Sizes and strides are passed at run time, counted in vectors. Only the vector's width and the number of dimensions left
after merging are compiled in, so new shapes seldom compile anything.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from .sizes import LoopNest

VECTOR_BYTES = 16
# Offsets switch to 64 bits with room to spare for the masked lanes of a last block.
_INT32_LIMIT = 2**31 - 2**20
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def vector_width(itemsize: int, extents: Iterable[int]) -> int:
    """Returns the most elements, up to 16 bytes of them, that divide every extent."""
    return math.gcd(max(VECTOR_BYTES // itemsize, 1), *extents)


def in_vectors(loops: LoopNest, itemsize: int) -> tuple[LoopNest, int]:
    """Returns the loops with their sizes and strides counted in vectors, and the width of those vectors."""
    if any(steps[-1] != 1 for steps in loops.strides):
        return loops, 1
    width = vector_width(itemsize, [loops.sizes[-1], *(step for steps in loops.strides for step in steps[:-1])])
    strides = tuple((*(step // width for step in steps[:-1]), 1) for steps in loops.strides)
    return LoopNest((*loops.sizes[:-1], loops.sizes[-1] // width), strides), width


def index_type(*tensors: torch.Tensor) -> Any:
    """Chooses 32-bit offsets where they suffice, because 64-bit division is many times slower."""
    for tensor in tensors:
        span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if max(span, tensor.numel()) > _INT32_LIMIT:
            return tl.int64
    return tl.int32


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor as integers of the same size, so that one compiled kernel moves every dtype of that size."""
    if tensor.element_size() not in _WORDS:
        raise NotImplementedError(f"{tensor.dtype} is wider than 8 bytes")
    return tensor.view(_WORDS[tensor.element_size()])


@triton.jit
def offset_of(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Returns the offset of the element that comes `index`-th in a loop nest with these sizes and strides."""
    offset = tl.zeros_like(index)
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return offset + index * strides[0]


@triton.jit
def vectors_at(pointer: tl.tensor, offsets: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Returns a row of pointers for each vector, in a form that the compiler sees as one aligned access."""
    return pointer + offsets[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def is_below(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether `0 <= position < size`, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    return position.to(UNSIGNED) < tl.cast(size, UNSIGNED)
