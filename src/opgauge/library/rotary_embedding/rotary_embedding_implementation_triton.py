"""This kernel applies rotary position embedding to the queries and the keys in one launch, in either pass.

A block takes a tile of tokens, and up to four heads of the queries or of the keys. Each thread holds one vector from
each half of those heads, so the two elements of a pair never cross threads, and it loads the tables once for all its
heads. The backward pass is the same kernel with the rotation transposed.

Each pass reads the queries and the keys once and writes them once. The tables are read again from cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.addressing import index_type, vector_width
from .._common.dtypes import promoted, require_float32_sums
from .._common.gradients import needs_backward
from .._common.hints import all_hinted, extent, hinted
from .._common.launch import Launch, multiprocessors, per_layout
from .._common.replay import replayed
from .._common.sizes import Extents, ceil_div, power_of_two

WARPS = 4
# The most heads that a block takes. It takes fewer until there are this many blocks for each multiprocessor.
HEADS = 4
BLOCKS_PER_SM = 4


@triton.jit
def _first_halves(base: tl.tensor, strides: tl.tuple, place: tl.tuple, head: tl.tensor) -> tl.tensor:
    """Returns pointers to the first half of one head, for the batches, positions and columns in `place`."""
    rows = place[0] * extent(strides[0]) + head * extent(strides[1]) + place[1] * extent(strides[2])
    return base + (rows + place[2] * extent(strides[3]))


@triton.jit
def _load_halves(
    base: tl.tensor, strides: tl.tuple, place: tl.tuple, head: tl.tensor, half: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = _first_halves(base, strides, place, head)
    return tl.load(first, mask=inside, other=0.0), tl.load(first + half * extent(strides[3]), mask=inside, other=0.0)


@triton.jit
def _rotate_heads(
    out: tl.tensor, source: tl.tensor, out_strides: tl.tuple, strides: tl.tuple, first: tl.tensor, heads: tl.tensor,
    cos: tl.tuple, sin: tl.tuple, place: tl.tuple, half: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    # The compiler moves no load above a store, so all the loads are written first.
    loaded = ()
    for i in tl.static_range(HEADS):
        is_head = tl.where(first + i < heads, inside, False)
        loaded = loaded + (_load_halves(source, strides, place, first + i, half, is_head),)  # type: ignore[assignment]  # noqa: RUF005
    to_first = sin[1].to(tl.float32) if BACKWARD else -sin[0].to(tl.float32)
    to_second = -sin[0].to(tl.float32) if BACKWARD else sin[1].to(tl.float32)
    for i in tl.static_range(HEADS):
        a, b = loaded[i][0].to(tl.float32), loaded[i][1].to(tl.float32)  # type: ignore[var-annotated]
        target, is_head = _first_halves(out, out_strides, place, first + i), tl.where(first + i < heads, inside, False)
        tl.store(target, a * cos[0].to(tl.float32) + b * to_first, mask=is_head)
        tl.store(target + half * extent(out_strides[3]), b * cos[1].to(tl.float32) + a * to_second, mask=is_head)


@triton.jit(do_not_specialize=["tokens", "length", "q_heads", "k_heads"])
def _rotate(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, q_heads: tl.tensor, k_heads: tl.tensor, half_hint: tl.tuple,
    strides: tl.tuple, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, HEADS: tl.constexpr, BACKWARD: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`strides` has those of the six tensors, each as [batch, heads, length, head_dim]."""
    half = extent(half_hint).to(INDEX)
    q_groups, strips = tl.cdiv(q_heads, HEADS), tl.cdiv(half, COLUMNS)
    groups, block = q_groups + tl.cdiv(k_heads, HEADS), tl.program_id(0).to(INDEX)
    group, tile = block % groups, block // groups
    token = (tile // strips * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tile % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place, inside = (token // length, token % length, column), (token < tokens) & (column < half)
    cos = _load_halves(cosines, strides[4], place, 0, half, inside)
    sin = _load_halves(sines, strides[5], place, 0, half, inside)
    if group < q_groups:
        first = group * HEADS
        _rotate_heads(q_out, q, strides[0], strides[2], first, q_heads, cos, sin, place, half, inside, HEADS, BACKWARD)
    else:
        first = (group - q_groups) * HEADS
        _rotate_heads(k_out, k, strides[1], strides[3], first, k_heads, cos, sin, place, half, inside, HEADS, BACKWARD)


@per_layout
def _plan(q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Launch:
    tensors = [q_out, k_out, q, k, cos.unsqueeze(1), sin.unsqueeze(1)]
    (batch, q_heads, length, head_dim), k_heads = q.shape, k.shape[1]
    # A stride of 0 shares a table among the batch, and spoils no alignment.
    strides = [[step * (size > 1) for size, step in zip(each.shape, each.stride(), strict=True)] for each in tensors]
    half, tokens = head_dim // 2, batch * length
    vector = vector_width(max(each.element_size() for each in tensors), [half])
    columns = min(power_of_two(half), 32 * WARPS * vector)
    height = 32 * WARPS * vector // columns

    def blocks(heads: int) -> int:
        return (
            ceil_div(tokens, height) * ceil_div(half, columns) * (ceil_div(q_heads, heads) + ceil_div(k_heads, heads))
        )

    heads = HEADS
    while heads > 1 and blocks(heads) < BLOCKS_PER_SM * multiprocessors(q.device):
        heads //= 2
    return Launch(
        _rotate, blocks(heads), tokens, length, q_heads, k_heads, hinted(half, vector),
        tuple(all_hinted(each, vector) for each in strides), height, columns, heads, backward, index_type(*tensors),
        warps=WARPS,
    )  # fmt: skip


@replayed
def _embed(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    outs = torch.empty_like(q, dtype=promoted(q, cos, sin)), torch.empty_like(k, dtype=promoted(k, cos, sin))
    if q.numel() or k.numel():
        _plan(*outs, q, k, cos, sin, False)(*outs, q, k, cos, sin)
    return outs


@replayed
def _differentiate(
    q_grad: Tensor, k_grad: Tensor, cos: Tensor, sin: Tensor, strides: tuple[Extents, ...],
    dtypes: tuple[torch.dtype, ...],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    for_q = q_grad.new_empty_strided(q_grad.shape, strides[0], dtype=dtypes[0])
    for_k = k_grad.new_empty_strided(k_grad.shape, strides[1], dtype=dtypes[1])
    if for_q.numel() or for_k.numel():
        _plan(for_q, for_k, q_grad, k_grad, cos, sin, True)(for_q, for_k, q_grad, k_grad, cos, sin)
    return for_q, for_k


class _Rotary(torch.autograd.Function):
    """It saves only the tables. Each gradient gets its input's layout, which the projection before it wants."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = _embed(q, k, cos, sin)
        ctx.save_for_backward(cos, sin)
        ctx.strides, ctx.dtypes = (q_out.stride(), k_out.stride()), (q.dtype, k.dtype)
        return q_out, k_out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_differentiate(q_grad, k_grad, cos, sin, ctx.strides, ctx.dtypes), None, None


def rotary_embedding_kernel_impl(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    require_float32_sums(q, k, cos, sin)
    shape, other, table = q.shape, k.shape, cos.shape
    if len(shape) != 4 or shape[3] % 2 or other[:1] != shape[:1] or other[2:] != shape[2:]:
        raise NotImplementedError("needs queries and keys that differ only in their number of heads, of an even size")
    if sin.shape != table or table[1:] != shape[2:] or table[0] not in (1, shape[0]):
        raise NotImplementedError("needs tables of the shape [batch or 1, length, head_dim]")
    if needs_backward(cos, sin):
        raise NotImplementedError("the tables get no gradient")
    if needs_backward(q, k):
        return _Rotary.apply(q, k, cos, sin)  # type: ignore[no-any-return, no-untyped-call]
    return _embed(q, k, cos, sin)
