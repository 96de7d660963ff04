"""These two algorithms compute an embedding's gradient where each row is indexed only a few times.

For a small table, each block owns up to 1,024 columns of one row, and searches all the indices for that row.

For a large table, a first launch marks each row with its first position among the indices, its last, and their count.
In a second launch, each block owns 4 to 32 rows. The marks are enough for a row that occurs at most twice, so it
searches only for the more frequent rows.

Both read the gradient once and write the table once. They add in float32, in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import index_type
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.launch import Launch, supports_pdl
from .._common.lookback import claim_workspace
from .._common.sizes import ceil_div, power_of_two
from .lane_search import Scatter

MARKED_AT_ONCE = 128


@triton.jit
def _search(
    grad: tl.tensor, indices: tl.tensor, row: tl.tensor, count: tl.tensor, in_row: tl.tensor, down: tl.tensor,
    SEARCH: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the sum of the gradient's rows whose index is `row`. Each lane notes its matches as bits.

    `SEARCH` holds the number of indices for each lane, the number of lanes, and how many matches are fetched together.
    """
    NONE: tl.constexpr = 2**31 - 1
    BATCH: tl.constexpr = SEARCH[2]
    depth, lane = tl.arange(0, SEARCH[0])[:, None], tl.arange(0, SEARCH[1])
    sums = tl.zeros(grad.shape, tl.float32)
    for start in range(0, count, SEARCH[0] * SEARCH[1]):
        position = start + depth * SEARCH[1] + lane[None, :]
        row_ids = tl.load(indices + position, mask=position < count, other=-2).to(tl.int32)
        bits = tl.sum(tl.where(row_ids == row, 1 << depth, 0), 0)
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


@triton.jit(do_not_specialize=["epoch", "padding", "count", "table_rows"])
def _mark(
    indices: tl.tensor, workspace: tl.tensor, epoch: tl.tensor, padding: tl.tensor, count: tl.tensor,
    table_rows: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Marks each row with its first position, its last position and its count, in the workspace.

    The epoch is in each mark's high bits and only grows, so an atomic maximum replaces whatever an earlier launch left.
    """
    launch_dependents(PDL)
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row_ids = tl.load(indices + position, mask=position < count, other=-1).to(tl.int64)
    counts = (row_ids >= 0) & (row_ids < table_rows) & (row_ids != padding)
    marks, blank = workspace + 4 * row_ids, epoch.to(tl.int64) << 32
    tl.atomic_max(marks, blank + (count - position), mask=counts, sem="relaxed")
    tl.atomic_max(marks + 1, blank + position, mask=counts, sem="relaxed")
    tl.atomic_max(marks + 2, blank + tl.zeros_like(row_ids), mask=counts, sem="relaxed")
    tl.atomic_add(marks + 2, 1 + tl.zeros_like(row_ids), mask=counts, sem="relaxed")


@triton.jit(do_not_specialize=["epoch", "table_rows"])
def _marked_rows(
    out: tl.tensor, grad: tl.tensor, indices: tl.tensor, workspace: tl.tensor, epoch: tl.tensor, count: tl.tensor,
    table_rows: tl.tensor, width: tl.tensor, strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SEARCH: tl.constexpr, PDL: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(width, COLUMNS)
    top, column = (
        tl.program_id(0) // strips * ROWS,
        (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)).to(INDEX),
    )
    row, in_row = (top + tl.arange(0, ROWS))[:, None], column < width
    grad, out = grad + column * strides[1], out + column
    wait_for_primary(PDL)
    marks, is_row = workspace + 4 * row.to(tl.int64), row < table_rows
    first = count - tl.load(marks, mask=is_row, other=0).to(tl.int32)
    last = tl.load(marks + 1, mask=is_row, other=0).to(tl.int32)
    counted = tl.load(marks + 2, mask=is_row, other=0)
    hits = tl.where(counted >> 32 == epoch, counted.to(tl.int32), 0)
    one = tl.load(grad[None, :] + first.to(INDEX) * strides[0], mask=(hits > 0) & in_row[None, :], other=0.0)
    other = tl.load(grad[None, :] + last.to(INDEX) * strides[0], mask=(hits > 1) & in_row[None, :], other=0.0)
    is_done = is_row & (hits <= 2) & in_row[None, :]
    tl.store(out[None, :] + row.to(INDEX) * width, one.to(tl.float32) + other.to(tl.float32), mask=is_done)
    frequent = tl.min(tl.where(hits > 2, row, table_rows))
    while frequent < table_rows:
        sums = _search(grad, indices, frequent, count, in_row, strides[0], SEARCH, INDEX)
        tl.store(out + frequent.to(INDEX) * width, sums, mask=in_row)
        frequent = tl.min(tl.where((hits > 2) & (row > frequent), row, table_rows))


def _search_shape(count: int, warps: int, most_depth: int, batch: int) -> tuple[int, int, int]:
    lanes = 64 * warps
    return min(power_of_two(ceil_div(count, lanes)), most_depth), lanes, batch


def plan_row_search(out: Tensor, grad: Tensor) -> Scatter:
    """Plans the one launch for a small table."""
    (table_rows, width), count = out.shape, len(grad)
    columns, warps = min(power_of_two(width), 1024), 2 if count <= 512 or table_rows > 2 * count else 4
    search = _search_shape(count, warps, 32, 8 if count >= 2 * table_rows else 4)
    return Launch(
        _search_rows, table_rows * ceil_div(width, columns), count, width, grad.stride(), columns, search,
        index_type(out, grad), warps=warps,
    )  # fmt: skip


def plan_marked_rows(out: Tensor, grad: Tensor) -> Scatter:
    """Plans the two launches for a large table. Only one thread at a time may call the result."""
    (table_rows, width), count, pdl = out.shape, len(grad), supports_pdl(out.device)
    # A block searches for its frequent rows one after the other, so it gets few rows where many are frequent.
    rows, columns, warps = (
        (32, 256, 8) if 4 * count <= table_rows else (8, 1024, 8) if 2 * count <= table_rows else (4, 1024, 4)
    )
    columns = min(power_of_two(width), columns)
    mark = Launch(_mark, ceil_div(count, MARKED_AT_ONCE), count, table_rows, MARKED_AT_ONCE, pdl)
    write = Launch(
        _marked_rows, ceil_div(table_rows, rows) * ceil_div(width, columns), count, table_rows, width, grad.stride(),
        rows, columns, _search_shape(count, warps, 16, 4), pdl, index_type(out, grad), warps=warps, pdl=pdl,
    )  # fmt: skip

    def scatter(out: Tensor, grad: Tensor, indices: Tensor, padding: int) -> None:
        # Marks must last from one launch to the next, so they have their own workspace.
        workspace = claim_workspace(4 * table_rows, out.device, "marks")
        mark(indices, *workspace, padding)
        write(out, grad, indices, *workspace)

    return scatter
