"""This kernel sums or averages the rows of a table in each bag, in one pass.

A block takes 128 bytes of the columns of one bag. It loads up to 32 of the bag's rows at once, in 16-byte vectors,
while the next indices are already on their way, and adds the rows up only at the end. So a long bag is not a long chain
of loads that each wait for the last. An index or an offset out of range fails a device-side assertion, as in ATen.

It reads the indices, their weights and the rows that they name. It writes the output once, and the bag of each index
and the size of each bag, which ATen's backward pass needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES, index_type
from .._common.dtypes import dense, require_float32_sums
from .._common.hints import extent, hinted
from .._common.launch import Launch, per_layout
from .._common.sizes import ceil_div

SUM, MEAN = 0, 1
TILE_BYTES, WARPS = 128, 2
# The rows that a block loads at once, if the bags hold fewer than that on average and otherwise.
FEW_ROWS, MANY_ROWS = 8, 32


@triton.jit(
    do_not_specialize=["bags", "count", "rows", "padding"],
    do_not_specialize_on_alignment=["indices", "offsets", "scales"],
)
def _embedding_bag(
    out: tl.tensor, bag_of_index: tl.tensor, bag_sizes: tl.tensor, table: tl.tensor, indices: tl.tensor,
    offsets: tl.tensor, scales: tl.tensor, bags: tl.tensor, count: tl.tensor, rows: tl.tensor, padding: tl.tensor,
    width_hint: tl.tuple, row_stride: tl.tuple, column_stride: tl.tuple, AVERAGES: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    width = extent(width_hint)
    tiles = tl.cdiv(width, COLUMNS)
    bag, tile = tl.program_id(0).to(INDEX) // tiles, tl.program_id(0).to(INDEX) % tiles
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    given_begin, given_end = tl.load(offsets + bag), tl.load(offsets + bag + 1, mask=bag + 1 < bags, other=count)
    are_offsets = (
        (given_begin >= 0) & (given_begin <= given_end) & (given_end <= count) & ((bag > 0) | (given_begin == 0))
    )
    begin, end = tl.where(are_offsets, given_begin, 0).to(INDEX), tl.where(are_offsets, given_end, 0).to(INDEX)

    lane = tl.arange(0, ROWS)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    sizes, strays = tl.zeros((ROWS, 1), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    ahead = tl.load(indices + begin + lane, mask=begin + lane < end, other=0)
    for first in range(begin, end, ROWS):
        row, place = ahead, first + lane
        ahead = tl.load(indices + place + ROWS, mask=place + ROWS < end, other=0)
        is_row = (place < end) & (row >= 0) & (row < rows)
        is_summed = is_row & (row != padding)
        pointers = table + row.to(INDEX) * extent(row_stride) + column[None, :] * extent(column_stride)
        values = tl.load(pointers, mask=is_summed & (column < width)[None, :], other=0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + place, mask=is_summed, other=0.0).to(tl.float32)
        sums += values
        sizes += is_summed.to(tl.int32)
        strays += ((place < end) & ~is_row).to(tl.int32)
        tl.store(bag_of_index + place, bag, mask=place < tl.where(tile == 0, end, 0))

    size, total = tl.sum(sizes), tl.sum(sums, 0)
    if AVERAGES:
        total /= tl.maximum(size, 1).to(tl.float32)
    tl.store(out + bag * width + column, total, mask=column < width)
    tl.store(bag_sizes + bag, size, mask=tile == 0)
    tl.device_assert(are_offsets, "the offsets of the bags must start at 0, never fall, and lie within the indices")
    tl.device_assert(tl.sum(strays) == 0, "an index of the embedding bag is out of range")


@per_layout
def _plan(
    table: Tensor, indices: Tensor, offsets: Tensor, mode: int, scales: Tensor | None, is_closed: bool, padding: int
) -> tuple[int, Launch]:
    require_float32_sums(table)
    if table.dim() != 2 or indices.dim() != 1 or offsets.dim() != 1 or len(offsets) < is_closed:
        raise RuntimeError("the table must be a matrix, and the indices and the offsets must be vectors")
    if not {indices.dtype, offsets.dtype} <= {torch.int32, torch.int64}:
        raise RuntimeError("the indices and the offsets must be int32 or int64")
    if scales is not None and (scales.shape, scales.dtype) != (indices.shape, table.dtype):
        raise RuntimeError("there must be one weight for each index, of the table's dtype")
    if mode not in ((SUM, MEAN) if scales is None else (SUM,)) or not table.shape[1]:
        raise NotImplementedError("a bag's maximum, its weighted mean, and a table with no columns are left to ATen")
    bags, (rows, width) = len(offsets) - is_closed, table.shape
    vector, columns = VECTOR_BYTES // table.element_size(), TILE_BYTES // table.element_size()
    out = torch.empty(bags, width, device="meta")
    return bags, Launch(
        _embedding_bag, bags * ceil_div(width, columns), bags, len(indices), rows, padding, hinted(width, vector),
        hinted(table.stride(0), vector), hinted(table.stride(1)), mode == MEAN,
        FEW_ROWS if len(indices) < FEW_ROWS * bags else MANY_ROWS, columns, index_type(table, indices, out),
        warps=WARPS, asserts=True,
    )  # fmt: skip


def _embedding_bag_kernel_impl(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bags, launch = _plan(weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding_idx)
    integers = indices if indices.dtype is torch.int64 else offsets
    out = weight.new_empty((bags, weight.shape[1]))
    bag_of_index, bag_sizes = integers.new_empty(indices.shape), integers.new_empty(offsets.shape)
    if bags:
        launch(
            out, bag_of_index, bag_sizes, weight, indices.contiguous(), offsets.contiguous(), dense(per_sample_weights)
        )
    return out, bag_of_index, bag_sizes, integers.new_empty(0)
