"""This module plans the forward pass of a pooling, in which a thread computes a few rows of one column."""

from typing import NamedTuple

from .columns import MOST_LOADS, require_few_columns
from .windows import Axis

ROWS = (8, 4, 2, 1)


class Band(NamedTuple):
    """A band is `rows` of the output, for which a thread reads `source_rows`, `unroll` of them at a time."""

    rows: int
    source_rows: int
    unroll: int


def band_of(down: Axis, across: Axis) -> Band:
    """Returns the tallest band whose loads can all be written out. A taller one shares more rows among its windows."""
    require_few_columns(across.taps)
    rows = next(
        each
        for each in ROWS
        if each == 1
        or (each < 2 * down.windows and ((each - 1) * down.stride + down.reach) * across.taps <= MOST_LOADS)
    )
    source_rows = (rows - 1) * down.stride + down.reach
    return Band(rows, source_rows, source_rows if source_rows * across.taps <= MOST_LOADS else 1)
