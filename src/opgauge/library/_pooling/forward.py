"""This module plans the forward pass of a pooling, in which a thread computes a few rows of one column."""

from typing import NamedTuple

from .._common.sizes import ceil_div
from .columns import MOST_LOADS, require_few_columns
from .windows import Axis

MOST_ROWS = 8


class Band(NamedTuple):
    """A band is `rows` of the output, for which a thread reads `source_rows`, `unroll` of them at a time."""

    rows: int
    source_rows: int
    unroll: int


def band_of(down: Axis, across: Axis) -> Band:
    """Returns the fewest bands of one height whose loads can all be written out. Taller ones share more rows."""
    require_few_columns(across.taps)
    most = max(min((MOST_LOADS // across.taps - down.reach) // down.stride + 1, MOST_ROWS), 1)
    rows = ceil_div(down.windows, ceil_div(down.windows, most))
    source_rows = (rows - 1) * down.stride + down.reach
    return Band(rows, source_rows, source_rows if source_rows * across.taps <= MOST_LOADS else 1)
