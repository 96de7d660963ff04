"""This kernel computes ReLU's backward pass: it zeroes the gradient where the input is at most the threshold.

Each block makes 4 KiB of the output, in the output's memory order, and in 16-byte vectors where the strides allow. It
reads both inputs once and writes the output once.
"""

import torch
import triton
import triton.language as tl

from .._common.addressing import in_vectors, index_type, offset_of, vectors_at
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._common.sizes import ceil_div, merge_dims

VECTORS_PER_BLOCK = 256
WARPS = 4


@triton.jit(do_not_specialize=["count"])
def _threshold_backward(
    out: tl.tensor, grad: tl.tensor, source: tl.tensor, threshold: tl.float64, count: tl.tensor, sizes: tl.tuple,
    grad_strides: tl.tuple, source_strides: tl.tuple, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
    INDEX: tl.constexpr, COMPARED: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < count)[:, None]
    values = tl.load(vectors_at(source, offset_of(index, sizes, source_strides), VECTOR), mask=inside)
    grads = tl.load(vectors_at(grad, offset_of(index, sizes, grad_strides), VECTOR), mask=inside)
    blocked = values.to(COMPARED) <= tl.full((), threshold, tl.float64).to(COMPARED)
    tl.store(vectors_at(out, index, VECTOR), tl.where(blocked, tl.zeros_like(grads), grads), mask=inside)


@per_layout
def _plan(out: torch.Tensor, grad: torch.Tensor, source: torch.Tensor) -> Launch:
    if not out.is_floating_point():
        raise NotImplementedError(f"{out.dtype} is not a real floating-point type")
    # In the order of the output's memory, so that its writes are contiguous.
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    extents = ([each[dim] for dim in order] for each in (out.shape, grad.stride(), source.stride()))
    loops, vector = in_vectors(merge_dims(*extents), out.element_size())
    count = out.numel() // vector
    block = VECTORS_PER_BLOCK * (16 // out.element_size()) // vector
    compared = tl.float64 if out.dtype is torch.float64 else tl.float32
    return Launch(
        _threshold_backward, ceil_div(count, block), count, loops.sizes, *loops.strides,
        vector, block, index_type(out, grad, source), compared, warps=WARPS,
    )  # fmt: skip


@replayed
def threshold_backward_kernel_impl(grad_output: torch.Tensor, self: torch.Tensor, threshold: float) -> torch.Tensor:
    dtype = self.dtype if self.dtype is grad_output.dtype else torch.result_type(grad_output, self)
    grad, source = (
        (grad_output, self) if grad_output.shape == self.shape else torch.broadcast_tensors(grad_output, self)
    )
    out = torch.empty_like(source, dtype=dtype)
    if out.numel():
        _plan(out, grad, source)(out, grad, source, float(threshold))
    return out
