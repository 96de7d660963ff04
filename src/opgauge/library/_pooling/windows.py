"""This module turns the arguments of a pooling into a description of its windows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """An axis is the height or the width of an input of `size` elements, which `windows` windows cover."""

    size: int
    windows: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """The distance from a window's first element to just past its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def constants(self) -> tuple[int, ...]:
        return self.taps, self.stride, self.padding, self.dilation

    def is_even(self, counts_padding: bool) -> bool:
        """Whether every window averages the same number of elements."""
        overhang = (self.windows - 1) * self.stride - self.padding + self.reach - self.size
        return overhang <= self.padding if counts_padding else overhang <= 0 and self.padding == 0

    def touching(self, patch: int) -> tuple[int, int]:
        """Returns the first and the last window that touch any patch, if the input is cut into patches of this size.

        They are counted from the last window that starts at or before the patch's first element.
        """
        phases = [self.padding % self.stride] if patch % self.stride == 0 else [0, self.stride - 1]
        first, last = -((self.reach - 1 - phases[0]) // self.stride), (phases[-1] + patch - 1) // self.stride
        return min(first, last), last


def _axis(size: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Axis:
    reach = (taps - 1) * dilation + 1
    if min(taps, stride, dilation) < 1 or not 0 <= padding <= min(taps, reach) // 2:
        raise RuntimeError("a window, its stride and its dilation must be positive, and padding at most half a window")
    windows = (size + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    windows -= ceil_mode and (windows - 1) * stride >= size + padding
    if windows < 1:
        raise RuntimeError(f"a window of {reach} is larger than the padded image")
    return Axis(size, windows, taps, stride, padding, dilation)


def axes_of(
    source: Tensor, window: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    ceil_mode: bool, *pooled: Tensor,
) -> tuple[Axis, Axis]:  # fmt: skip
    """Returns the height and the width. Any `pooled` tensors must have the shape of the result."""
    lists = window, stride or window, padding, dilation
    if source.dim() not in (3, 4) or not all(source.shape[-3:]) or any(len(each) not in (1, 2) for each in lists):
        raise RuntimeError("pooling takes images that are not empty, and one or two numbers for each of its settings")
    down, across = map(_axis, source.shape[-2:], *((each[0], each[-1]) for each in lists), [ceil_mode] * 2)
    if any(each.shape != (*source.shape[:-2], down.windows, across.windows) for each in pooled):
        raise RuntimeError("the gradient or the indices do not have the shape of this pooling's result")
    return down, across


def pair(values: int | Sequence[int]) -> tuple[int, ...]:
    return (values,) if isinstance(values, int) else tuple(values)
