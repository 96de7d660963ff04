# mypy: disable-error-code="assignment, var-annotated"
"""This kernel sums or averages the rows of a table in each bag, in one pass.

A block takes up to 512 bytes of the columns of one bag. A thread loads up to 4 vectors of each of its rows, which share
the work on the index. The block loads up to 32 rows at once, while the next indices are already on their way, and adds
the rows up only at the end. So a long bag is not a long chain of loads that each wait for the last. An index or an
offset out of range fails a device-side assertion, as in ATen.

It reads the indices, their weights and the rows that they name. It writes the output once, and the bag of each index
and the size of each bag, which ATen's backward pass needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES, index_type, is_below
from .._common.division import as_divisor, divide
from .._common.dtypes import dense, require_float32_sums
from .._common.hints import extent, hinted
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._common.sizes import ceil_div, power_of_two

SUM, MEAN = 0, 1
# A row is cut into parts of this many bytes, and a block takes a few of them.
PART_BYTES, MOST_PARTS = 128, 4
# A slab is the rows of which each thread loads one vector in each part. A block loads a few slabs at once.
MOST_WARPS, MOST_SLABS = 2, 4


@triton.jit
def _load_indices(indices: tl.tensor, place: tl.tensor, end: tl.tensor, SLABS: tl.constexpr) -> tl.tuple:
    named = ()
    for i in tl.static_range(SLABS):
        named += (tl.load(indices + place + i * place.shape[0], mask=place + i * place.shape[0] < end, other=-1),)
    return named


@triton.jit(
    do_not_specialize=["bags", "count", "rows", "padding"],
    do_not_specialize_on_alignment=["indices", "offsets", "scales"],
)
def _embedding_bag(
    out: tl.tensor, bag_of_index: tl.tensor, bag_sizes: tl.tensor, table: tl.tensor, indices: tl.tensor,
    offsets: tl.tensor, scales: tl.tensor, bags: tl.tensor, count: tl.tensor, rows: tl.tensor, padding: tl.tensor,
    tiles: tl.tuple, width_hint: tl.tuple, row_stride: tl.tuple, column_stride: tl.tuple, AVERAGES: tl.constexpr,
    ROWS: tl.constexpr, SLABS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr, THREADS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    width = extent(width_hint)
    bag, tile = divide(tl.program_id(0).to(INDEX), tiles)
    column = (tile * (PARTS * COLUMNS) + tl.arange(0, COLUMNS))[None, :]
    given_begin, given_end = tl.load(offsets + bag), tl.load(offsets + bag + 1, mask=bag + 1 < bags, other=count)
    are_offsets = (
        (given_begin >= 0) & (given_begin <= given_end) & (given_end <= count) & ((bag > 0) | (given_begin == 0))
    )
    begin, end = tl.where(are_offsets, given_begin, 0).to(INDEX), tl.where(are_offsets, given_end, 0).to(INDEX)

    lane, sums = tl.arange(0, ROWS)[:, None], ()
    for _ in tl.static_range(PARTS):
        sums += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    ahead = _load_indices(indices, begin + lane, end, SLABS)
    for first in range(begin, end, SLABS * ROWS):
        values, factors = (), ()
        for i in tl.static_range(SLABS):
            row = ahead[i].to(INDEX)
            is_summed = is_below(row, rows) & (row != padding)
            line = table + row * extent(row_stride) + column * extent(column_stride)
            for j in tl.static_range(PARTS):
                is_value = is_summed & (column + j * COLUMNS < width)
                values += (tl.load(line + tl.cast(j * COLUMNS, INDEX) * extent(column_stride), is_value, 0.0),)
            factors += (1.0 if scales is None else tl.load(scales + first + lane + i * ROWS, is_summed, 0.0),)
        ahead, new_sums = _load_indices(indices, first + SLABS * ROWS + lane, end, SLABS), ()
        for j in tl.static_range(PARTS):
            total = sums[j]
            for i in tl.static_range(SLABS):
                total += values[i * PARTS + j].to(tl.float32) * factors[i]
            new_sums += (total,)
        sums = new_sums

    # Here each index has one thread, where the loop above gives it one for each vector.
    sizes, has_strays = tl.zeros((THREADS,), tl.int32), tl.zeros((THREADS,), tl.int1)
    for first in range(begin, end, THREADS):
        place = first + tl.arange(0, THREADS)
        named = tl.load(indices + place, mask=place < end)
        has_strays |= (place < end) & ((named < 0) | (named >= rows))
        sizes += ((place < end) & (named != padding)).to(tl.int32)
        tl.store(bag_of_index + place, bag, mask=place < tl.where(tile == 0, end, 0))
    size = tl.sum(sizes)
    for j in tl.static_range(PARTS):
        result = tl.sum(sums[j], 0, keep_dims=True)
        if AVERAGES:
            result /= tl.maximum(size, 1).to(tl.float32)
        tl.store(out + bag * width + column + j * COLUMNS, result, mask=column + j * COLUMNS < width)
    tl.store(bag_sizes + bag, size, mask=tile == 0)
    tl.device_assert(are_offsets, "the offsets of the bags must start at 0, never fall, and lie within the indices")
    tl.device_assert(~has_strays, "an index of the embedding bag is out of range")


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
    vector, columns = VECTOR_BYTES // table.element_size(), PART_BYTES // table.element_size()
    out, tiles = torch.empty(bags, width, device="meta"), ceil_div(width, MOST_PARTS * columns)
    # A block makes room for twice the usual bag's rows.
    each_warp, wanted = 32 * vector // columns, power_of_two(2 * len(indices) // max(bags, 1))
    slabs = min(ceil_div(wanted, each_warp), MOST_SLABS)
    warps = min(ceil_div(wanted, each_warp * slabs), MOST_WARPS)
    return bags, Launch(
        _embedding_bag, bags * tiles, bags, len(indices), rows, padding, as_divisor(tiles), hinted(width, vector),
        hinted(table.stride(0), vector), hinted(table.stride(1)), mode == MEAN, warps * each_warp, slabs, columns,
        ceil_div(width, tiles * columns), 32 * warps, index_type(table, indices, out), warps=warps, asserts=True,
    )  # fmt: skip


@replayed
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
