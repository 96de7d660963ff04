"""These are the Triton kernels for a gated activation, `activation(gate) * up`, and for its backward pass.

Each block makes consecutive vectors of the output, in the output's memory order and of 16 bytes where the strides
allow. So the two inputs may be the halves of one projection. The forward pass reads two tensors and writes one. The
backward pass computes the activation again, so it reads three tensors and writes two.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.addressing import in_vectors, index_type, offset_of, vectors_at
from .._common.dtypes import promoted, require_float32_sums
from .._common.gradients import needs_backward
from .._common.launch import Launch, multiprocessors, per_layout
from .._common.replay import replayed
from .._common.sizes import ceil_div, merge_dims
from .functions import gelu_tanh, silu

WARPS = 4
# The elements that each thread takes of each tensor. If that leaves multiprocessors idle, it takes one vector.
FORWARD_PER_THREAD = 8
BACKWARD_PER_THREAD = 8


@triton.jit
def _load(
    source: tl.tensor, index: tl.tensor, count: tl.tensor, sizes: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr
) -> tl.tensor:
    pointers = vectors_at(source, offset_of(index, sizes, strides), VECTOR)
    return tl.load(pointers, mask=(index < count)[:, None], other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _forward(
    out: tl.tensor, gate: tl.tensor, up: tl.tensor, count: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    GELU: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    x, factor = _load(gate, index, count, sizes, strides[0], VECTOR), _load(up, index, count, sizes, strides[1], VECTOR)
    value, _ = gelu_tanh(x) if GELU else silu(x)
    tl.store(vectors_at(out, index, VECTOR), value * factor, mask=(index < count)[:, None])


@triton.jit(do_not_specialize=["count"])
def _backward(
    for_gate: tl.tensor, for_up: tl.tensor, gate: tl.tensor, up: tl.tensor, grad: tl.tensor, count: tl.tensor,
    sizes: tl.tuple, strides: tl.tuple, GELU: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    x, factor = _load(gate, index, count, sizes, strides[0], VECTOR), _load(up, index, count, sizes, strides[1], VECTOR)
    g = _load(grad, index, count, sizes, strides[2], VECTOR)
    value, slope = gelu_tanh(x) if GELU else silu(x)
    tl.store(vectors_at(for_gate, index, VECTOR), g * factor * slope, mask=(index < count)[:, None])
    tl.store(vectors_at(for_up, index, VECTOR), g * value, mask=(index < count)[:, None])


@per_layout
def _plan(is_gelu: bool, out: Tensor, *inputs: Tensor) -> Launch:
    """Plans the forward pass for two inputs, and the backward pass for three."""
    kernel, per_thread = (_forward, FORWARD_PER_THREAD) if len(inputs) == 2 else (_backward, BACKWARD_PER_THREAD)
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    extents = ([each[dim] for dim in order] for each in (out.shape, *(source.stride() for source in inputs)))
    loops, vector = in_vectors(merge_dims(*extents), max(each.element_size() for each in (out, *inputs)))
    count, block = out.numel() // vector, 32 * WARPS * per_thread // vector
    if count < block * multiprocessors(out.device):
        block = 32 * WARPS
    return Launch(
        kernel, ceil_div(count, block), count, loops.sizes, loops.strides, is_gelu, vector, block,
        index_type(out, *inputs), warps=WARPS,
    )  # fmt: skip


@replayed
def _activate(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    out = torch.empty_like(gate, dtype=promoted(gate, up))
    if out.numel():
        _plan(is_gelu, out, gate, up)(out, gate, up)
    return out


@replayed
def _differentiate(gate: Tensor, up: Tensor, grad: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    for_gate, for_up = torch.empty_like(gate), torch.empty_like(gate, dtype=up.dtype)
    if grad.numel():
        _plan(is_gelu, for_gate, gate, up, grad)(for_gate, for_up, gate, up, grad)
    return for_gate, for_up


class _Gated(torch.autograd.Function):
    """It saves only its inputs, where eager also keeps the activation."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return _activate(gate, up, is_gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_differentiate(gate, up, grad, ctx.is_gelu), None


def gated(gate: Tensor, up: Tensor, *, is_gelu: bool) -> Tensor:
    """The activation is SiLU, or else GELU's tanh approximation."""
    require_float32_sums(gate, up)
    if gate.shape != up.shape:
        raise NotImplementedError("needs two tensors of one shape")
    if needs_backward(gate, up):
        return _Gated.apply(gate, up, is_gelu)  # type: ignore[no-any-return, no-untyped-call]
    return _activate(gate, up, is_gelu)
