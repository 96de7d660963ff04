"""This kernel computes both passes of a mean cross-entropy by online softmax, with no float32 copy of the logits.

The forward pass reads the logits once, a row to a block, and keeps three numbers for each row. The backward pass reads
them once more and writes their gradient once. Rows with an ignored label are not read. The code is in `_losses/`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.dtypes import require_float32_sums
from .._common.replay import replayed
from .._losses.cross_entropy import add_statistics, empty_statistics, mean_loss, require_labels, write_gradient


@replayed
def _loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    statistics = empty_statistics(labels)
    add_statistics(statistics, logits, labels)
    return mean_loss(statistics, labels, logits.shape[1]), statistics


@replayed
def _differentiate(logits: Tensor, labels: Tensor, statistics: Tensor, grad: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    write_gradient(out, logits, labels, statistics, grad)
    return out


class _CrossEntropy(torch.autograd.Function):
    """It saves the logits as they are, where eager keeps their log-softmax in float32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        loss, statistics = _loss(logits, labels)
        ctx.save_for_backward(logits, labels, statistics)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels, statistics = ctx.saved_tensors
        return _differentiate(logits, labels, statistics, grad), None


def cross_entropy_kernel_impl(logits: Tensor, labels: Tensor) -> Tensor:
    require_float32_sums(logits)
    if logits.dim() != 2:
        raise NotImplementedError("needs a matrix of logits")
    require_labels(labels, *logits.shape)
    return _CrossEntropy.apply(logits, labels)  # type: ignore[no-any-return, no-untyped-call]
