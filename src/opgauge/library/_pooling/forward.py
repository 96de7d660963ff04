"""This module plans the forward pass of a pooling, in which a thread computes a few rows of one column."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.sizes import ceil_div
from .columns import MOST_LOADS, cover, each_thread, require_few_columns, safe_offsets
from .windows import Axis

# Windows that share no rows gain nothing from a band, and a warp reads denser memory if it takes planes instead.
MOST_ROWS, MOST_PLANES = 8, 4
# A thread with a stride between its rows is quicker with fewer loads than `MOST_LOADS`.
STRIDED_LOADS = 24
# The rows of a band whose windows are too large for their loads to be written out.
LOOPED_ROWS = 4


class Bands(NamedTuple):
    """A band is `rows` of the output, for which a thread reads `source_rows`, `unroll` of them at a time."""

    blocks: int
    sizes: tuple[Any, ...]
    rows: int
    source_rows: int
    unroll: int
    # The rows and the columns of the source that need no mask.
    safe_rows: tuple[int, int]
    safe_columns: tuple[int, int]


def bands_of(out: Tensor, down: Axis, across: Axis, device: torch.device) -> Bands:
    """Plans the fewest bands of one height whose loads can all be written out. Taller ones share more rows."""
    require_few_columns(across.taps)
    is_shared, spare = down.reach > down.stride, each_thread(2 * out.numel(), device)
    fitting = ((MOST_LOADS if down.stride == 1 else STRIDED_LOADS) // across.taps - down.reach) // down.stride + 1
    most = min(fitting if fitting > 0 else LOOPED_ROWS, MOST_ROWS, spare) if is_shared else 1
    rows = ceil_div(down.windows, ceil_div(down.windows, most))
    source_rows = (rows - 1) * down.stride + down.reach
    unroll = source_rows if source_rows * across.taps <= MOST_LOADS else 1
    safe = (
        safe_offsets(-axis.padding, (axis.windows - own) * axis.stride - axis.padding, range(reach), axis.size)
        for axis, own, reach in ((down, rows, source_rows), (across, 1, across.reach))
    )
    planes = 1 if is_shared else min(MOST_PLANES, MOST_LOADS // (source_rows * across.taps), spare)
    blocks, sizes = cover(out, ceil_div(down.windows, rows), planes)
    return Bands(blocks, sizes, rows, source_rows, unroll, *safe)
