"""The Triton fill behind `new_zeros`, `new_ones` and `new_full`. Writes the output once; reads nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from opgauge.library._addressing import as_words, index_type
from opgauge.library._launch import Launch, per_layout
from opgauge.library._new import allocate
from opgauge.library._sizes import ceil_div

BLOCK_BYTES = 4096
# The last block stores element by element, which takes long if it is the only one.
FEW_BYTES = 2**18


@triton.jit(do_not_specialize=["word", "count"])
def _fill(out: tl.tensor, word: tl.int64, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    start = tl.program_id(0).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    value = word.to(out.dtype.element_ty)
    # A mask on an odd count would split every vector, so only the last block has one.
    if start + BLOCK <= count:
        tl.store(out + index, value)
    else:
        tl.store(out + index, value, mask=index < count)


def new_filled(like: torch.Tensor, size: Sequence[int], value: complex, options: dict[str, Any]) -> torch.Tensor:
    out = allocate(like, size, options)
    if out.device != like.device:
        raise NotImplementedError("the output is on another device than the input")
    if out.numel():
        # -0.0 equals 0, but is another word.
        launch, word = _plan(out, value, repr(value))
        launch(out, word)
    return out


@per_layout
def _plan(out: torch.Tensor, value: complex, spelling: str) -> tuple[Launch, int]:
    # PyTorch rounds the value, so the bits are the ones that ATen would write.
    word = int(as_words(torch.scalar_tensor(value, dtype=out.dtype, device="cpu")))
    block = BLOCK_BYTES // out.element_size()
    if out.nbytes <= FEW_BYTES:
        block //= 4
    return Launch(_fill, ceil_div(out.numel(), block), out.numel(), block, index_type(out), moves_words=1), word
