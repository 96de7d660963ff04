"""Draws the tensors of the `fused` suite. Keep it stable: an edit gives every case a new id.

Nothing here reads a tensor's values, so that the judge can skip to any case on the meta device.
"""

import torch
from torch import Tensor

IGNORED = -100


def normal(
    *shape: int, mean: float = 0.0, std: float = 1.0, grad: bool = False, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    return torch.empty(shape, dtype=dtype).normal_(mean, std).requires_grad_(grad)


def norm_weight(width: int, *, grad: bool) -> Tensor:
    """It is near 1, as a trained one is, but varied enough to show a kernel that ignores it."""
    return normal(width, mean=1.0, std=0.25, grad=grad)


def token_labels(tokens: int, vocabulary: int) -> Tensor:
    """Every eighth is ignored, as padding is."""
    return torch.randint(vocabulary, (tokens,)).masked_fill(torch.arange(tokens) % 8 == 7, IGNORED)
