"""This module works out which products a thread of the depthwise kernel computes as it slides down an image.

The kernel reads a source and writes a target. Those are the input and the output in the forward pass, and their
gradients the other way round in the backward pass. A unit is the least distance after which the pattern of products
repeats: one element of the output, and one stride of the input.
"""

from itertools import accumulate, product
from typing import NamedTuple

from .._common.sizes import ceil_div
from .problem import Window

# For each sum, the pairs of indices whose values are multiplied and added to it. Triton takes only flat tuples, so the
# table opens with where each sum's pairs start and where the last ones end. Its first entry is thus the sums plus one.
Products = tuple[int, ...]


class Axis(NamedTuple):
    """An axis pairs the source's positions with the target's, along the height or the width."""

    window: Window
    is_backward: bool

    @property
    def source_unit(self) -> int:
        return 1 if self.is_backward else self.window.stride

    @property
    def target_unit(self) -> int:
        return self.window.stride if self.is_backward else 1

    def tap(self, source: int, target: int) -> int | None:
        """Returns the filter's tap that joins these positions, if any does."""
        image, output = (target, source) if self.is_backward else (source, target)
        tap = image - output * self.window.stride + self.window.padding
        return tap if 0 <= tap < self.window.taps else None

    def sources_of(self, units: int, word: int) -> range:
        """Returns the source's positions that this many units of the target need, in whole words."""
        near = range(-self.window.taps, units * self.source_unit + self.window.taps)
        targets = range(units * self.target_unit)
        needed = [source for source in near if any(self.tap(source, target) is not None for target in targets)]
        return range(needed[0] // word * word, ceil_div(needed[-1] + 1, word) * word)

    def targets_of(self, units: int) -> range:
        """Returns the target's positions that this many units of the source reach, and at least as many units."""
        near = range(-self.window.taps, units * self.target_unit + self.window.taps)
        sources = range(units * self.source_unit)
        reached = [target for target in near if any(self.tap(source, target) is not None for source in sources)]
        return range(reached[0], max(reached[-1] + 1, reached[0] + units * self.target_unit))

    def period(self, source_size: int, target_size: int, units: int) -> int:
        """Returns how many steps of `units` an image takes, with the blank rows that keep it apart from the next."""
        reached, rows = self.targets_of(units), units * self.target_unit
        source_steps = ceil_div(source_size, units * self.source_unit)
        farthest = self.targets_of(1)[-1] + (source_size - 1) // self.source_unit * self.target_unit
        return max(source_steps, ceil_div(max(target_size - reached[0], farthest + 1, reached.stop), rows))


def _table(sums: list[list[tuple[int, int]]]) -> Products:
    starts = accumulate((2 * len(pairs) for pairs in sums), initial=len(sums) + 1)
    return (*starts, *(index for pairs in sums for pair in pairs for index in pair))


def products(
    down: Axis, across: Axis, depth: int, width: int, source_columns: range, channels: int
) -> tuple[Products, Products]:
    """Returns the products of one step, for each element of the target and for each tap of the weight's gradient.

    The first are pairs of a source's element and a tap, and the second of a source's and a target's element. Elements
    and taps are numbered by row, then column, then channel. A step is `depth` units high and `width` units wide.
    """
    sources = list(product(range(depth * down.source_unit), source_columns))
    targets = list(product(down.targets_of(depth), range(width * across.target_unit)))
    by_target: list[list[tuple[int, int]]] = [[] for _ in range(len(targets) * channels)]
    by_tap: list[list[tuple[int, int]]] = [[] for _ in range(down.window.taps * across.window.taps * channels)]
    for (i, source), (j, target) in product(enumerate(sources), enumerate(targets)):
        row, column = down.tap(source[0], target[0]), across.tap(source[1], target[1])
        if row is None or column is None:
            continue
        for channel in range(channels):
            tap = (row * across.window.taps + column) * channels + channel
            by_target[j * channels + channel].append((i * channels + channel, tap))
            by_tap[tap].append((i * channels + channel, j * channels + channel))
    return _table(by_target), _table(by_tap)
