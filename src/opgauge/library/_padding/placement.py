"""This kernel places a tensor inside a larger or smaller one, and fills the rest with a constant, in one pass.

It moves bits, so it serves every dtype. A thread stores whole 8-byte words of the output, which is dense. Where the
rows are aligned, it loads whole words too. Otherwise it assembles each word from narrower units, which may come from
two rows.

It reads the part of the source that is kept once, and writes the output once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import as_words, index_type
from .._common.hints import all_hinted, extent
from .._common.launch import Launch
from .._common.sizes import ceil_div

WORD_BYTES, WORDS_PER_BLOCK = 8, 512
_UNSIGNED = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}


class Dim(NamedTuple):
    """A dimension has `size` elements in the output. The source's `length` elements go to `start`, `step` apart."""

    size: int
    length: int
    start: int
    step: int
    stride: int

    @property
    def is_whole(self) -> bool:
        return self.size == self.length and self.start == 0 and self.step == 1


@triton.jit
def _along(index: tl.tensor, dim: tl.tuple) -> tl.tuple:
    """Returns whether the source has an element at this index of the output, and its offset."""
    distance = index - extent(dim[2])
    element = distance // extent(dim[3])
    is_element = (distance >= 0) & (element < extent(dim[1])) & (distance % extent(dim[3]) == 0)
    return is_element, element * extent(dim[4])


@triton.jit
def _row(index: tl.tensor, dims: tl.tuple) -> tl.tuple:
    is_row, offset = index >= 0, tl.zeros_like(index)
    for i in tl.static_range(len(dims) - 2, -1, -1):
        is_element, step = _along(index % extent(dims[i][0]) if i > 0 else index, dims[i])
        is_row, offset, index = is_row & is_element, offset + step, index // extent(dims[i][0])
    return is_row, offset


@triton.jit(do_not_specialize=["fill", "words"], do_not_specialize_on_alignment=["out", "source"])
def _place(
    out: tl.tensor, source: tl.tensor, fill: tl.int64, words: tl.tensor, dims: tl.tuple, UNIT: tl.constexpr,
    WORD: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`dims` are counted in units, and a row is at least as long as a word."""
    UNITS: tl.constexpr = WORD.primitive_bitwidth // UNIT.primitive_bitwidth
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inner = dims[len(dims) - 1]
    row, column = index * UNITS // extent(inner[0]), index * UNITS % extent(inner[0])
    is_row, offset = _row(row, dims)
    is_next_row, next_offset = _row(row + 1, dims)
    word = tl.zeros((BLOCK,), WORD)
    for i in tl.static_range(UNITS):
        wraps = column + i >= extent(inner[0]) if i > 0 else tl.zeros_like(is_row)
        is_element, step = _along(tl.where(wraps, column + i - extent(inner[0]), column + i), inner)
        is_element &= (index < words) & tl.where(wraps, is_next_row, is_row)
        pointers = source.to(tl.pointer_type(UNIT)) + (tl.where(wraps, next_offset, offset) + step)
        word |= tl.load(pointers, mask=is_element, other=fill.to(UNIT)).to(WORD) << (i * UNIT.primitive_bitwidth)
    tl.store(out.to(tl.pointer_type(WORD)) + index, word, mask=index < words)


def _merged(dims: Sequence[Dim]) -> list[Dim]:
    """Joins each dimension that is copied whole to the one outside it, where the source's strides allow."""
    merged: list[Dim] = []
    for dim in [each for each in dims if not (each.is_whole and each.size == 1)] or [Dim(1, 1, 0, 1, 1)]:
        outer = merged[-1] if merged else None
        if outer and dim.is_whole and outer.step == 1 and outer.stride == dim.size * dim.stride:
            merged[-1] = Dim(outer.size * dim.size, outer.length * dim.size, outer.start * dim.size, 1, dim.stride)
        else:
            merged.append(dim)
    return merged


def placement(out: Tensor, source: Tensor, dims: Sequence[Dim], value: complex, is_aligned: bool) -> Launch:
    """Plans the launch that writes `out` from `source`. `dims` are in the order of the output's memory."""
    itemsize = as_words(source).element_size()
    *outer, inner = _merged(dims)
    unit = 1
    if is_aligned and inner.stride == inner.step == 1:
        unit = math.gcd(WORD_BYTES // itemsize, inner.size, inner.length, inner.start, *(each.stride for each in outer))
        outer = [each._replace(stride=each.stride // unit) for each in outer]
        inner = Dim(inner.size // unit, inner.length // unit, inner.start // unit, 1, 1)
    units = math.gcd(WORD_BYTES // (itemsize * unit), out.numel() // unit, 1 << (inner.size.bit_length() - 1))
    # PyTorch rounds the value, so the bits are the ones that ATen would write.
    fill = int(torch.full((WORD_BYTES // itemsize,), value, dtype=source.dtype, device="cpu").view(torch.int64))
    words = out.numel() // (unit * units)
    return Launch(
        _place, ceil_div(words, WORDS_PER_BLOCK), fill, words, tuple(map(all_hinted, (*outer, inner))),
        _UNSIGNED[itemsize * unit], _UNSIGNED[itemsize * unit * units], WORDS_PER_BLOCK, index_type(out, source),
        as_integers=2,
    )  # fmt: skip
