"""Grouped-query attention of one new token for each sequence, over a cache in pages, as a server keeps it.

`q` is [batch, heads, head_dim], and each cache is [pages, page_size, kv_heads, head_dim]. A row of `page_table` lists
one sequence's pages in order, and `lengths` says how many of their slots are in use.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    k, v = (cache[page_table].flatten(1, 2) for cache in (k_cache, v_cache))
    grouped = q.unflatten(1, (k.shape[2], -1))
    scores = torch.einsum("bhgd,bthd->bhgt", grouped, k) * q.shape[-1] ** -0.5
    is_unused = torch.arange(k.shape[1], device=q.device) >= lengths[:, None, None, None]
    weights = scores.masked_fill(is_unused, -torch.inf).softmax(-1, dtype=torch.float32).to(q.dtype)
    return torch.einsum("bhgt,bthd->bhgd", weights, v).flatten(1, 2)


PAGE_SIZE = 16
CASES = merged(
    (3, 70, 4, 2, 32),
    (
        ((s.batch, s.cached + 1, s.model.heads, s.model.kv_heads, s.model.head_dim), s.name, s.model.layers)
        for s in STEPS
        # Gemma caps its scores, or has a sliding window.
        if s.cached and not s.model.is_gemma
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for batch, longest, heads, kv_heads, head_dim in CASES:
        pages = -(-longest // PAGE_SIZE)
        k_cache, v_cache = (normal(batch * pages, PAGE_SIZE, kv_heads, head_dim) for _ in range(2))
        page_table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
        # The sequences end anywhere in their last few pages, so that a kernel reads nearly all that the floor counts.
        lengths = longest - torch.randint(3 * PAGE_SIZE, (batch,), dtype=torch.int32)
        yield normal(batch, heads, head_dim, std=2.0), k_cache, v_cache, page_table, lengths
