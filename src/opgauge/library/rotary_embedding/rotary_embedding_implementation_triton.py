"""This kernel applies rotary position embedding to the queries and the keys in one launch, in either pass.

A block takes a few neighbouring heads of the queries or of the keys, token by token, as a projection lays them out.
Each thread holds one vector from each half of a head, so the two elements of a pair never cross threads. The backward
pass is the same kernel with the rotation transposed.

Each pass reads the queries and the keys once and writes them once. The tables are read again from cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.addressing import index_type, vector_width
from .._common.division import as_divisor, divide
from .._common.dtypes import promoted, require_float32_sums
from .._common.gradients import needs_backward
from .._common.hints import all_hinted, extent, hinted
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._common.sizes import Extents, ceil_div, power_of_two

WARPS, HEADS_PER_THREAD = 4, 1


@triton.jit
def _first_halves(base: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    """Returns pointers to the first half of some heads. `place` has their batches, heads, positions and columns."""
    rows = place[0] * extent(strides[0]) + place[1] * extent(strides[1]) + place[2] * extent(strides[2])
    return base + (rows + place[3] * extent(strides[3]))


@triton.jit
def _load_halves(
    base: tl.tensor, strides: tl.tuple, place: tl.tuple, half: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = _first_halves(base, strides, place)
    second = first + half * extent(strides[3])
    return tl.load(first, mask=inside).to(tl.float32), tl.load(second, mask=inside).to(tl.float32)


@triton.jit
def _rotate_heads(
    block: tl.tensor, tensors: tl.tuple, strides: tl.tuple, heads: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """`tensors` are the output, the input and the two tables. A row is one head of one token."""
    tile, strip = divide(block, sizes[2])
    half, column = extent(sizes[3]).to(block.dtype), (strip * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    token, head = divide((tile * ROWS + tl.arange(0, ROWS))[:, None], heads)
    batch, position = divide(token, sizes[1])
    place, inside = (batch, head, position, column), (batch < extent(sizes[0])) & (column < half)
    a, b = _load_halves(tensors[1], strides[1], place, half, inside)
    cos = _load_halves(tensors[2], strides[2], (batch, 0, position, column), half, inside)
    sin = _load_halves(tensors[3], strides[3], (batch, 0, position, column), half, inside)
    out = _first_halves(tensors[0], strides[0], place)
    tl.store(out, a * cos[0] + b * (sin[1] if BACKWARD else -sin[0]), mask=inside)
    tl.store(out + half * extent(strides[0][3]), b * cos[1] + a * (-sin[0] if BACKWARD else sin[1]), mask=inside)


@triton.jit(do_not_specialize=["q_blocks"])
def _rotate(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_blocks: tl.tensor,
    heads: tl.tuple, sizes: tl.tuple, strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    BACKWARD: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`sizes` are the batch, the length, the strips of columns and half a head.

    `strides` has those of the six tensors, each as [batch, heads, length, head_dim].
    """
    block = tl.program_id(0).to(INDEX)
    if block < q_blocks:
        q_strides = strides[0], strides[2], strides[4], strides[5]
        _rotate_heads(block, (q_out, q, cos, sin), q_strides, heads[0], sizes, ROWS, COLUMNS, BACKWARD)
    else:
        k_strides = strides[1], strides[3], strides[4], strides[5]
        _rotate_heads(block - q_blocks, (k_out, k, cos, sin), k_strides, heads[1], sizes, ROWS, COLUMNS, BACKWARD)


@per_layout
def _plan(q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Launch:
    tensors = [q_out, k_out, q, k, cos.unsqueeze(1), sin.unsqueeze(1)]
    (batch, _, length, head_dim), heads = q.shape, (q.shape[1], k.shape[1])
    # A stride of 0 shares a table among the batch, and spoils no alignment.
    strides = [[step * (size > 1) for size, step in zip(each.shape, each.stride(), strict=True)] for each in tensors]
    half = head_dim // 2
    vector = vector_width(max(each.element_size() for each in tensors), [half])
    columns = min(power_of_two(half), 32 * WARPS * vector)
    height, strips = HEADS_PER_THREAD * 32 * WARPS * vector // columns, ceil_div(half, columns)
    q_blocks, k_blocks = (ceil_div(batch * length * each, height) * strips for each in heads)
    return Launch(
        _rotate, q_blocks + k_blocks, q_blocks, tuple(as_divisor(max(each, 1)) for each in heads),
        (hinted(batch), as_divisor(length), as_divisor(strips), hinted(half, vector)),
        tuple(all_hinted(each, vector) for each in strides), height, columns, backward, index_type(*tensors),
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
