"""This algorithm computes an embedding's gradient in one launch, for any indices, dtype and scaling.

Each block owns a tile of the table. For each of its rows, several lanes search the indices side by side, and add up the
gradient's rows that match. The gradient is read once and the table is written once, except that the used rows of a
sparsely used table are zeroed first. Every block reads the indices, from cache.

That search is quadratic. So where there are many indices they are sorted first, and each block then reads only its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import index_type
from .._common.launch import Launch
from .._common.sizes import ceil_div, power_of_two

# A planned algorithm. It takes the table to fill, the gradient as a matrix, the indices, and the padding index or -1.
Scatter = Callable[[Tensor, Tensor, Tensor, int], None]

# Past this many comparisons, sorting first is quicker.
SEARCH_LIMIT = 2**25
ZEROED_ELEMENTS = 4096


class _Tile(NamedTuple):
    """A tile is the part of the table, `rows` x `columns`, that one block owns.

    The block looks at `lanes` x `depth` indices at a time, and fetches one matching row of the gradient for each lane
    at a time.
    """

    rows: int
    columns: int
    lanes: int
    depth: int
    warps: int


@triton.jit
def _load_indices(indices: tl.tensor, position: tl.tensor, end: tl.tensor, NONE: tl.constexpr) -> tl.tensor:
    return tl.load(indices + position, mask=position < end, other=NONE).to(tl.int32)


@triton.jit(do_not_specialize=["count", "table_rows", "padding", "rows"])
def _embedding_backward(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, order: tl.tensor, bounds: tl.tensor, padding: tl.tensor,
    count: tl.tensor, table_rows: tl.tensor, width: tl.tensor, grad_down: tl.tensor, grad_across: tl.tensor,
    rows: tl.tensor, COLUMNS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr, ZEROED_ROWS: tl.constexpr,
    MEAN: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    NONE: tl.constexpr = 2**31 - 1
    column_blocks = tl.cdiv(width, COLUMNS)
    block = tl.program_id(0) // column_blocks
    column = (tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)).to(INDEX)
    in_row = column < width
    row = block * rows
    end_row = tl.minimum(row + rows, table_rows)
    if order is None:
        begin, end = 0, count
    else:
        begin, end = tl.load(bounds + block), tl.load(bounds + block + 1)
    places = tl.arange(0, LANES)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]

    if ZEROED_ROWS > 0:
        # Most of a large table is never indexed, so zero all of it, and then visit only the rows that are.
        for first in range(row, end_row, ZEROED_ROWS):
            zeroed = first + tl.arange(0, ZEROED_ROWS)
            pointers = out + zeroed.to(INDEX)[:, None] * width + column[None, :]
            tl.store(pointers, 0.0, mask=(zeroed < end_row)[:, None] & in_row[None, :])
        first_used = end_row
        for start in range(begin, end, LANES * DEPTH):
            row_ids = _load_indices(indices, start + places, end, NONE)
            first_used = tl.minimum(first_used, tl.min(tl.where(row_ids >= row, row_ids, NONE)))
        row = first_used
        tl.debug_barrier()

    while row < end_row:
        sums = tl.zeros((LANES, COLUMNS), SUM)
        hits = tl.zeros((LANES,), tl.int32)
        next_row = end_row
        for start in range(begin, end, LANES * DEPTH):
            row_ids = _load_indices(indices, start + places, end, NONE)
            if ZEROED_ROWS > 0:
                next_row = tl.minimum(next_row, tl.min(tl.where(row_ids > row, row_ids, NONE)))
            waiting = tl.where((row_ids == row) & (row != padding), start + places, NONE)
            position = tl.min(waiting, 1)
            more = True
            while more:
                found = position != NONE
                source = position if order is None else tl.load(order + position, mask=found, other=0)
                pointers = grad + source.to(INDEX)[:, None] * grad_down + column[None, :] * grad_across
                values = tl.load(pointers, mask=found[:, None] & in_row[None, :], other=0.0)
                if DEPTH == 1:
                    more = False
                else:
                    waiting = tl.where(waiting == position[:, None], NONE, waiting)
                    position = tl.min(waiting, 1)
                    more = tl.min(position) != NONE
                sums += values.to(SUM)
                hits += found.to(tl.int32)
        total = tl.sum(sums, 0)
        if MEAN:
            total /= tl.maximum(tl.sum(hits), 1).to(SUM)
        tl.store(out + row.to(INDEX) * width + column, total.to(out.dtype.element_ty), mask=in_row)
        row = next_row


def _tile(count: int, table_rows: int, width: int, is_sorted: bool) -> _Tile:
    hits_per_row = count / table_rows
    if hits_per_row >= 64 and not is_sorted:
        # With few rows, narrow strips of columns give the parallelism, and every index gets a lane.
        lanes = min(power_of_two(count), 2048)
        return _Tile(1, min(power_of_two(width), 8 if lanes <= 512 else 16), lanes, 1, 8 if lanes <= 1024 else 16)
    columns = min(power_of_two(width), 1024)
    # The block with the most used rows ends last, so each block should have few of them.
    rows = min(max(table_rows // count // 2, 2), 128) if hits_per_row < 0.5 else 1
    if is_sorted:
        return _Tile(rows, columns, 8, 1, 4)
    # Real text repeats some tokens hundreds of times; four lanes keep those rows from holding up the rest.
    depth = min(power_of_two(ceil_div(count, 4)), 1024)
    # Every block reads all the indices, so a large table needs taller blocks.
    rows = max(rows, table_rows * count // SEARCH_LIMIT) if rows > 1 else rows
    return _Tile(rows, min(columns, 256), 4, depth, 1) if count <= 512 else _Tile(rows, columns, 4, depth, 4)


def plan_lane_search(out: Tensor, grad: Tensor, mean: bool) -> Scatter:
    """Plans the launch. With `mean`, each row is divided by the number of times that its index occurs."""
    (table_rows, width), count = out.shape, len(grad)
    is_sorted = count * min(count, table_rows) > SEARCH_LIMIT
    tile = _tile(count, table_rows, width, is_sorted)
    zeroed_rows = min(max(ZEROED_ELEMENTS // tile.columns, 1), power_of_two(tile.rows)) if tile.rows > 1 else 0
    launch = Launch(
        _embedding_backward, ceil_div(table_rows, tile.rows) * ceil_div(width, tile.columns), count, table_rows, width,
        *grad.stride(), tile.rows, tile.columns, tile.lanes, tile.depth, zeroed_rows, mean,
        tl.float64 if out.dtype is torch.float64 else tl.float32, index_type(out, grad), warps=tile.warps,
    )  # fmt: skip

    def scatter(out: Tensor, grad: Tensor, indices: Tensor, padding: int) -> None:
        order = bounds = None
        if is_sorted:
            indices, order = indices.view(count).sort(stable=True)
            first_rows = torch.arange(0, table_rows + tile.rows, tile.rows, dtype=indices.dtype, device=out.device)
            bounds = torch.searchsorted(indices, first_rows, out_int32=True)
        launch(out, grad, indices, order, bounds, padding)

    return scatter
