"""Rotary position embedding of the queries and the keys, as transformers applies it.

`q` and `k` are [batch, heads, length, head_dim], transposed from the projections' layout. `cos` and `sin` are
[batch or 1, length, head_dim], and the two halves of each of their rows are equal.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


def _rotate_half(x: Tensor) -> Tensor:
    first, second = x.unflatten(-1, (2, -1)).unbind(-2)
    return torch.cat((-second, first), -1)


# Liger and vLLM rotate in place.
scratch = ("q", "k", "grad_output")

CASES = merged(
    ((3, 7, 100), (4, 2, 32), True),
    (
        (
            ((s.batch, s.length, s.cached), (s.model.heads, s.model.kv_heads, s.model.head_dim), s.trains),
            s.name,
            # Every fourth layer of SmolLM3 has no position embedding.
            s.model.layers * 3 // 4 if s.model.kind == "smollm3" else s.model.layers,
        )
        for s in STEPS
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for (batch, length, cached), (heads, kv_heads, head_dim), grad in CASES:
        q, k = (normal(batch, length, each, head_dim).transpose(1, 2) for each in (heads, kv_heads))
        # Sequences with a cache have each reached a position of their own. The others share one table.
        positions = torch.arange(length) + torch.randint(cached + 1, (batch if cached else 1, 1))
        angles = (positions[..., None] * 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)).repeat(1, 1, 2)
        yield q.requires_grad_(grad), k.requires_grad_(grad), angles.cos().bfloat16(), angles.sin().bfloat16()
