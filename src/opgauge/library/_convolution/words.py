# mypy: disable-error-code="assignment"
"""These helpers move a thread's own piece of an image's row between memory and registers.

The piece is a tuple of values, by column and then by channel, and each value is a tensor with one element for each
thread. So a kernel can pick any of them at compile time, and the compiler has no layout to choose or convert. In
memory, neighbouring values form integer words of up to 8 bytes. Loaded words stay packed until they are needed, which
takes fewer registers and does not wait for the load.
"""

from typing import NamedTuple

import triton
import triton.language as tl

WORD_BYTES = 8


class Piece(NamedTuple):
    """A piece is `words` words of `pack` values, each `columns` wide, from the column `left` of a thread's strip on.

    The stride between columns is compiled in, so that a word's address is a constant offset in its instruction. Kernels
    get a piece as a plain tuple.
    """

    words: int
    pack: int
    columns: int
    left: int
    column_stride: int

    @property
    def span(self) -> range:
        return range(self.left, self.left + self.words * self.columns)


@triton.jit
def _word_at(start: tl.tensor, PIECE: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = start.dtype.element_ty.primitive_bitwidth * PIECE[1]
    WORD: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32 if BITS == 32 else tl.uint64
    return (start + (PIECE[3] + INDEX * PIECE[2]) * PIECE[4]).to(tl.pointer_type(WORD))


@triton.jit
def _room(room: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """Folds a row's mask into the columns that are left, so that each word's mask is one comparison."""
    return room - tl.where(is_row, 0, 1 << 30)


@triton.jit
def load_row(start: tl.tensor, is_row: tl.tensor, before: tl.tensor, room: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """Loads a piece, with zeros outside the image, which has `before` columns before `start`, and `room` from it."""
    room = _room(room, is_row)
    words = ()
    for i in tl.static_range(tl.constexpr(PIECE[0])):
        is_word = PIECE[3] + i * PIECE[2] < room
        if PIECE[3] + i * PIECE[2] < 0:
            is_word &= -PIECE[3] - i * PIECE[2] <= before
        word = tl.load(_word_at(start, PIECE, i), mask=is_word, other=0)
        words += (word.to(tl.uint32) if word.dtype == tl.uint16 else word,)
    return words


@triton.jit
def unpack(words: tl.tuple, DTYPE: tl.constexpr, PIECE: tl.constexpr) -> tl.tuple:
    """Returns the values in these words, as float32."""
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    values = ()
    for i in tl.static_range(len(words)):
        for j in tl.static_range(tl.constexpr(PIECE[1])):
            bits = (words[i] >> (j * BITS)).to(tl.uint16 if BITS == 16 else tl.uint32)
            values += (bits.to(DTYPE, bitcast=True).to(tl.float32),)
    return values


@triton.jit
def store_row(start: tl.tensor, values: tl.tuple, is_row: tl.tensor, room: tl.tensor, PIECE: tl.constexpr) -> None:
    """Rounds and stores a piece that starts at `start`, as far as the image has `room`."""
    DTYPE: tl.constexpr = start.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    room = _room(room, is_row)
    for i in tl.static_range(tl.constexpr(PIECE[0])):
        pointer = _word_at(start, PIECE, i)
        word = tl.zeros(start.shape, pointer.dtype.element_ty)
        for j in tl.static_range(tl.constexpr(PIECE[1])):
            bits = values[i * PIECE[1] + j].to(DTYPE).to(tl.uint16 if BITS == 16 else tl.uint32, bitcast=True)
            word |= bits.to(word.dtype) << (j * BITS)
        tl.store(pointer, word, mask=i * PIECE[2] < room)
