"""The router of a mixture of experts. It gives each token's `top_k` weights, the largest first, and their experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    if renormalise:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), experts


CASES = merged(
    (21, 12, 3, True, True),
    (
        (
            (s.tokens, s.model.experts, s.model.experts_per_token, s.model.kind != "olmoe", s.trains),
            s.name,
            s.model.layers,
        )
        for s in STEPS
        if s.model.experts
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for tokens, experts, top_k, renormalise, grad in CASES:
        yield normal(tokens, experts, grad=grad), top_k, renormalise
