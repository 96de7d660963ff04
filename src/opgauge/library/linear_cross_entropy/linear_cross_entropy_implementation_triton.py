"""This kernel computes both passes of a language model's head and its loss, for an eighth of the vocabulary at a time.

The matrix products are PyTorch's, and the kernels between them are in `_losses/`. The forward pass makes each chunk of
logits and reads it once, for an online softmax. The backward pass turns a chunk into its gradient, with one read and
one write, and multiplies that by the hidden states and by the weight.

Chunks of the vocabulary, unlike chunks of the tokens, let one product finish its rows of the weight's gradient. So that
large tensor is written once and has no float32 copy. Only the hidden states' gradient is summed over the chunks.

The forward pass keeps as many chunks as fit in a third of eager's peak memory, and the backward pass makes the others
again. That is three products in all if it keeps every chunk, and four if it keeps none. With 16-bit tensors, it keeps
every chunk from about 1.2 tokens for each of the model's dimensions, and none below about 0.55. Below 0.5 the weight's
gradient alone is more than that third.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.dtypes import require_float32_sums
from .._common.gradients import needs_backward
from .._common.sizes import ceil_div
from .._losses.cross_entropy import add_statistics, empty_statistics, mean_loss, require_labels, write_gradient

CHUNKS = 8
# A chunk's width is a multiple of a matrix product's tile. The last one's is at least a multiple of 16 bytes.
TILE, ALIGNMENT = 128, 8
# Eager's backward pass holds three float32 for each logit: the log-softmax, its gradient and the logits' gradient.
EAGER_BYTES_PER_LOGIT = 12
# The share of that which this kernel keeps within. With 1, it nearly always keeps every chunk.
MEMORY_SHARE = 1 / 3


def _chunks(vocabulary: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each chunk. The first is the widest.

    The few columns past the last multiple of 8 are a chunk of their own, since they would slow down a whole product.
    """
    aligned = vocabulary - vocabulary % ALIGNMENT
    width = ceil_div(vocabulary, CHUNKS * TILE) * TILE
    return list(pairwise(sorted({*range(0, aligned, width), aligned, vocabulary})))


def _kept_columns(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> int:
    """Returns how many columns of logits fit in the memory that the backward pass leaves free."""
    tokens, vocabulary, size = len(hidden), len(weight), dtype.itemsize
    copies = sum(size * each.numel() for each in (hidden, weight) if each.dtype is not dtype)
    gradients = size * weight.numel() * weight.requires_grad + (size + 4) * hidden.numel() * hidden.requires_grad
    free = MEMORY_SHARE * EAGER_BYTES_PER_LOGIT * tokens * vocabulary - copies - gradients
    return int(free / (size * max(tokens, 1))) - _chunks(vocabulary)[0][1]


def _as_chunk(buffer: Tensor, tokens: int, columns: int) -> Tensor:
    return buffer[: tokens * columns].view(tokens, columns)


class _LinearCrossEntropy(torch.autograd.Function):
    """It saves its inputs, the rows' statistics, and the chunks of logits that end within `kept_columns`.

    Each product is given its output, which also keeps autocast from changing its dtype.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, kept_columns: int) -> Tensor:
        tokens, statistics, kept = len(hidden), empty_statistics(labels), []
        for start, end in _chunks(len(weight)):
            logits = torch.mm(hidden, weight[start:end].T, out=hidden.new_empty((tokens, end - start)))
            add_statistics(statistics, logits, labels, start)
            if end <= kept_columns:
                kept.append(logits)
            # The next chunk can then have the same memory.
            del logits
        loss = mean_loss(statistics, labels, len(weight))
        ctx.save_for_backward(hidden, weight, labels, statistics, *kept)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, statistics, *kept = ctx.saved_tensors
        tokens, chunks = len(hidden), _chunks(len(weight))
        for_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        for_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        buffer, total = hidden.new_empty(tokens * chunks[0][1]), None
        for number, (start, end) in enumerate(chunks):
            slopes, rows = _as_chunk(buffer, tokens, end - start), weight[start:end]
            logits = kept[number] if number < len(kept) else torch.mm(hidden, rows.T, out=slopes)
            write_gradient(slopes, logits, labels, statistics, grad, start)
            if for_weight is not None:
                torch.mm(slopes.T, hidden, out=for_weight[start:end])
            if for_hidden is not None:
                torch.mm(slopes, rows, out=for_hidden)
                total = for_hidden.to(torch.float32, copy=True) if total is None else total.add_(for_hidden)
        if for_hidden is not None and total is not None:
            for_hidden.copy_(total)
        return for_hidden, for_weight, None, None


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Returns autocast's dtype where that is on. Otherwise a float32 weight is cast as autocast would cast it."""
    device = "cpu" if hidden.is_cpu else "cuda"
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if weight.dtype not in (hidden.dtype, torch.float32):
        raise NotImplementedError(f"the hidden states are {hidden.dtype}, but the weight is {weight.dtype}")
    return hidden.dtype


def linear_cross_entropy_kernel_impl(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    require_float32_sums(hidden, weight)
    if hidden.dim() != 2 or weight.shape[1:] != hidden.shape[1:]:
        raise NotImplementedError("needs two matrices of one width")
    require_labels(labels, len(hidden), len(weight))
    dtype = _product_dtype(hidden, weight)
    kept_columns = _kept_columns(hidden, weight, dtype) if needs_backward(hidden, weight) else 0
    return _LinearCrossEntropy.apply(hidden.to(dtype), weight.to(dtype), labels, kept_columns)  # type: ignore[no-any-return, no-untyped-call]
