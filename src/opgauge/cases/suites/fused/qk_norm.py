"""Qwen3's RMS norm of each head of the queries and the keys, which are [batch, length, heads, head_dim]."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import norm_weight, normal


def reference(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm(q, q_weight, eps), _norm(k, k_weight, eps)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


# Liger writes each input's gradient over its output's.
scratch = ("grad_output",)

CASES = merged(
    (3, 7, 4, 2, 32, True),
    (
        ((s.batch, s.length, s.model.heads, s.model.kv_heads, s.model.head_dim, s.trains), s.name, s.model.layers)
        for s in STEPS
        if s.model.kind.startswith("qwen3")
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for batch, length, heads, kv_heads, head_dim, grad in CASES:
        q, k = (normal(batch, length, each, head_dim, grad=grad) for each in (heads, kv_heads))
        yield q, k, norm_weight(head_dim, grad=grad), norm_weight(head_dim, grad=grad), 1e-6
