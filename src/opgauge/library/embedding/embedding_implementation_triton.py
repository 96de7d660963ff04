"""This kernel gathers the rows of a table that the indices name, in one pass.

Each block makes 256 consecutive vectors of the output, of up to 16 bytes each, whichever rows they belong to. It reads
the indices and the rows that they name, and writes the output once. An index outside the table fails a device-side
assertion, as in ATen.
"""

import torch
import triton
import triton.language as tl

from .._common.addressing import in_vectors, index_type, offset_of, vectors_at
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._common.sizes import LoopNest, ceil_div, merge_dims

VECTORS_PER_BLOCK = 256
WARPS = 4


@triton.jit(do_not_specialize=["count", "rows", "width", "row_stride"])
def _embedding(
    out: tl.tensor, weight: tl.tensor, indices: tl.tensor, count: tl.tensor, rows: tl.tensor, width: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor, index_sizes: tl.tuple, index_strides: tl.tuple,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    row = tl.load(indices + offset_of(index // width, index_sizes, index_strides), mask=inside, other=0)
    valid = inside & (row >= 0) & (row < rows)
    offsets = row.to(INDEX) * row_stride + index % width * column_stride
    values = tl.load(vectors_at(weight, offsets, VECTOR), mask=valid[:, None], other=0)
    tl.store(vectors_at(out, index, VECTOR), values, mask=inside[:, None])
    # This comes last, so that no load waits for it.
    tl.device_assert(valid, "an index of the embedding is out of range", mask=inside)


@per_layout
def _plan(out: torch.Tensor, weight: torch.Tensor, indices: torch.Tensor) -> Launch:
    table, vector = in_vectors(LoopNest(tuple(weight.shape), (weight.stride(),)), weight.element_size())
    lookup = merge_dims(indices.shape, indices.stride())
    count = out.numel() // vector
    return Launch(
        _embedding, ceil_div(count, VECTORS_PER_BLOCK), count, *table.sizes, *table.strides[0], lookup.sizes,
        *lookup.strides, vector, VECTORS_PER_BLOCK, index_type(out, weight, indices), warps=WARPS, as_integers=2,
        asserts=True,
    )  # fmt: skip


@replayed
def embedding_kernel_impl(
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"the indices must be int64 or int32, not {indices.dtype}")
    _, columns = weight.shape
    out = weight.new_empty((*indices.shape, columns))
    if out.numel():
        _plan(out, weight, indices)(out, weight, indices)
    return out
