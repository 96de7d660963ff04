"""This module turns the arguments of `avg_pool2d_backward` into a description of its windows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """An axis is the height or the width of an input of `size` elements, which `windows` windows cover."""

    size: int
    windows: int
    window: int
    stride: int
    padding: int
    counts_padding: bool

    @property
    def is_even(self) -> bool:
        """Whether every window averages the same number of elements."""
        overhang = (self.windows - 1) * self.stride - self.padding + self.window - self.size
        return overhang <= self.padding if self.counts_padding else overhang <= 0 and self.padding == 0


class Pooling(NamedTuple):
    """A pooling is the windows along both axes, and the divisor if the caller overrides it."""

    down: Axis
    across: Axis
    divisor: int | None


def pooling_of(
    grad: Tensor,
    source: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    counts_padding: bool,
    divisor: int | None,
) -> Pooling:
    if grad.shape[:-2] != source.shape[:-2] or source.dim() not in (3, 4) or divisor == 0:
        raise NotImplementedError("not the gradient of a pooling of this input")
    stride = stride or window
    return Pooling(
        Axis(source.shape[-2], grad.shape[-2], window[0], stride[0], padding[0], counts_padding),
        Axis(source.shape[-1], grad.shape[-1], window[-1], stride[-1], padding[-1], counts_padding),
        divisor,
    )
