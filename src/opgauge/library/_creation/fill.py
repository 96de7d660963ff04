"""This is the Triton fill behind `new_zeros`, `new_ones` and `new_full`.

The host rounds the value to the output's dtype, and each block stores those bits to 4 KiB of the output, in 16-byte
vectors. It reads nothing and writes the output once.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from .._common.addressing import VECTOR_BYTES, as_words, index_type
from .._common.launch import Launch, per_layout
from .._common.sizes import ceil_div
from .allocation import allocate

BLOCK_BYTES = 4096


@triton.jit(do_not_specialize=["word", "count"])
def _fill(
    out: tl.tensor, word: tl.int64, count: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
) -> None:
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    value = word.to(out.dtype.element_ty)
    # A mask on an odd count would split every vector, so the elements after the last whole one are stored apart.
    whole = count // VECTOR * VECTOR
    tl.store(out + index, value, mask=index < whole)
    if tl.program_id(0) == 0:
        rest = whole + tl.arange(0, VECTOR)
        tl.store(out + rest, value, mask=rest < count)


def new_filled(like: torch.Tensor, size: Sequence[int], value: complex, options: dict[str, Any]) -> torch.Tensor:
    out = allocate(like, size, options)
    if out.device != like.device:
        raise NotImplementedError("the output is on another device than the input")
    if out.numel():
        launch, word = _plan(out, value, repr(value))
        launch(out, word)
    return out


@per_layout
def _plan(out: torch.Tensor, value: complex, spelling: str) -> tuple[Launch, int]:
    """Plans a fill. `spelling` is only for the cache's key, which must tell -0.0 from 0."""
    # PyTorch rounds the value, so the bits are the ones that ATen would write.
    word = int(as_words(torch.scalar_tensor(value, dtype=out.dtype, device="cpu")))
    count, vector, block = out.numel(), VECTOR_BYTES // out.element_size(), BLOCK_BYTES // out.element_size()
    return Launch(_fill, ceil_div(count, block), count, vector, block, index_type(out), as_integers=1), word
