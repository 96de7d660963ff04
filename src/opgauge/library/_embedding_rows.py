"""An embedding's gradient where rows are named a few times each. Both ways add in float32, in a fixed order.

For a small table, each block searches the indices for one row. For a large one, a first launch marks each row's
first and last index and counts them, so that only a row with more than two has to be searched for.
"""

import threading

import triton
import triton.language as tl
from torch import Tensor

from opgauge.library._addressing import index_type
from opgauge.library._board import claim_board
from opgauge.library._embedding_lanes import Scatter
from opgauge.library._launch import Launch, can_overlap_launches
from opgauge.library._overlap import let_next_start, wait_for_previous
from opgauge.library._sizes import ceil_div, power_of_two

MARKED_AT_ONCE = 128

_marking = threading.Lock()


@triton.jit
def _search(
    grad: tl.tensor, indices: tl.tensor, row: tl.tensor, count: tl.tensor, in_row: tl.tensor, down: tl.tensor,
    SEARCH: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the gradients whose index is `row`. Each lane notes its matches as bits.

    `SEARCH` holds the indices for each lane, the lanes, and the batch.
    """
    NONE: tl.constexpr = 2**31 - 1
    BATCH: tl.constexpr = SEARCH[2]
    depth, lane = tl.arange(0, SEARCH[0])[:, None], tl.arange(0, SEARCH[1])
    sums = tl.zeros(grad.shape, tl.float32)
    for start in range(0, count, SEARCH[0] * SEARCH[1]):
        position = start + depth * SEARCH[1] + lane[None, :]
        named = tl.load(indices + position, mask=position < count, other=-2).to(tl.int32)
        bits = tl.sum(tl.where(named == row, 1 << depth, 0), 0)
        more = True
        while more:
            fetched = ()
            for _ in tl.static_range(BATCH):
                lowest = bits & -bits
                # A power of two's exponent says which bit it is.
                exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
                place = tl.where(bits != 0, start + exponent * SEARCH[1] + lane, NONE)
                first = tl.min(place)
                bits = tl.where(place == first, bits ^ lowest, bits)
                more = first != NONE
                mask = tl.where(more, in_row, False)
                fetched = fetched + (tl.load(grad + first.to(INDEX) * down, mask=mask, other=0.0),)  # type: ignore[assignment]  # noqa: RUF005
            for i in tl.static_range(BATCH):
                sums += fetched[i].to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["padding"])
def _search_rows(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, padding: tl.tensor, count: tl.tensor, width: tl.tensor,
    strides: tl.tuple, COLUMNS: tl.constexpr, SEARCH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(width, COLUMNS)
    row, column = tl.program_id(0) // strips, (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)).to(INDEX)
    sought = tl.where(row == padding, -1, row)
    sums = _search(grad + column * strides[1], indices, sought, count, column < width, strides[0], SEARCH, INDEX)
    tl.store(out + row.to(INDEX) * width + column, sums, mask=column < width)


@triton.jit(do_not_specialize=["tag", "padding", "count", "table_rows"])
def _mark(
    indices: tl.tensor, board: tl.tensor, tag: tl.tensor, padding: tl.tensor, count: tl.tensor, table_rows: tl.tensor,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Tags only grow, so a maximum replaces whatever an earlier launch left."""
    let_next_start(OVERLAP)
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    named = tl.load(indices + position, mask=position < count, other=-1).to(tl.int64)
    counts = (named >= 0) & (named < table_rows) & (named != padding)
    marks, blank = board + 4 * named, tag.to(tl.int64) << 32
    tl.atomic_max(marks, blank + (count - position), mask=counts, sem="relaxed")
    tl.atomic_max(marks + 1, blank + position, mask=counts, sem="relaxed")
    tl.atomic_max(marks + 2, blank + tl.zeros_like(named), mask=counts, sem="relaxed")
    tl.atomic_add(marks + 2, 1 + tl.zeros_like(named), mask=counts, sem="relaxed")


@triton.jit(do_not_specialize=["tag", "table_rows"])
def _marked_rows(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, board: tl.tensor, tag: tl.tensor, count: tl.tensor,
    table_rows: tl.tensor, width: tl.tensor, strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SEARCH: tl.constexpr, OVERLAP: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(width, COLUMNS)
    top, column = (
        tl.program_id(0) // strips * ROWS,
        (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)).to(INDEX),
    )
    row, in_row = (top + tl.arange(0, ROWS))[:, None], column < width
    grad, out = grad + column * strides[1], out + column
    wait_for_previous(OVERLAP)
    marks, is_row = board + 4 * row.to(tl.int64), row < table_rows
    first = count - tl.load(marks, mask=is_row, other=0).to(tl.int32)
    last = tl.load(marks + 1, mask=is_row, other=0).to(tl.int32)
    counted = tl.load(marks + 2, mask=is_row, other=0)
    hits = tl.where(counted >> 32 == tag, counted.to(tl.int32), 0)
    one = tl.load(grad[None, :] + first.to(INDEX) * strides[0], mask=(hits > 0) & in_row[None, :], other=0.0)
    other = tl.load(grad[None, :] + last.to(INDEX) * strides[0], mask=(hits > 1) & in_row[None, :], other=0.0)
    is_done = is_row & (hits <= 2) & in_row[None, :]
    tl.store(out[None, :] + row.to(INDEX) * width, one.to(tl.float32) + other.to(tl.float32), mask=is_done)
    crowded = tl.min(tl.where(hits > 2, row, table_rows))
    while crowded < table_rows:
        sums = _search(grad, indices, crowded, count, in_row, strides[0], SEARCH, INDEX)
        tl.store(out + crowded.to(INDEX) * width, sums, mask=in_row)
        crowded = tl.min(tl.where((hits > 2) & (row > crowded), row, table_rows))


def _search_shape(count: int, warps: int, most_depth: int, batch: int) -> tuple[int, int, int]:
    lanes = 64 * warps
    return min(power_of_two(ceil_div(count, lanes)), most_depth), lanes, batch


def plan_search(out: Tensor, grad: Tensor) -> Scatter:
    (table_rows, width), count = out.shape, len(grad)
    columns, warps = min(power_of_two(width), 1024), 2 if count <= 512 or table_rows > 2 * count else 4
    search = _search_shape(count, warps, 32, 8 if count >= 2 * table_rows else 4)
    return Launch(
        _search_rows, table_rows * ceil_div(width, columns), count, width, grad.stride(), columns, search,
        index_type(out, grad), warps=warps,
    )  # fmt: skip


def plan_marks(out: Tensor, grad: Tensor) -> Scatter:
    (table_rows, width), count, overlap = out.shape, len(grad), can_overlap_launches(out.device)
    # A block searches for its crowded rows one after the other, so it has few rows where many are crowded.
    rows, columns, warps = (
        (32, 256, 8) if 4 * count <= table_rows else (8, 1024, 8) if 2 * count <= table_rows else (4, 1024, 4)
    )
    columns = min(power_of_two(width), columns)
    mark = Launch(_mark, ceil_div(count, MARKED_AT_ONCE), count, table_rows, MARKED_AT_ONCE, overlap)
    write = Launch(
        _marked_rows, ceil_div(table_rows, rows) * ceil_div(width, columns), count, table_rows, width, grad.stride(),
        rows, columns, _search_shape(count, warps, 16, 4), overlap, index_type(out, grad), warps=warps, follows=overlap,
    )  # fmt: skip

    def scatter(out: Tensor, grad: Tensor, indices: Tensor, padding: int) -> None:
        # Marks must outlast a launch, so they have a board of their own, which one thread uses at a time.
        with _marking:
            board = claim_board(4 * table_rows, out.device, "marks")
            mark(indices, *board, padding)
            write(out, grad, indices, *board)

    return scatter
