"""Oracles of operators that pick elements by their positions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opgauge.ops.operator import Function

# An attribute in old opsets, and an input in later ones.
Numbers = Tensor | Sequence[int]


def _slice(
    x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None
) -> Tensor:
    """Unlike in Python, a backward slice that starts before the first element still takes that one."""
    given = (starts, ends, range(len(starts)) if axes is None else axes, [1] * len(starts) if steps is None else steps)
    for start, end, axis, step in zip(*(map(int, each) for each in given), strict=True):
        size = x.shape[axis]
        places = range(size)[max(start, -size) : end : step]
        x = x[(slice(None),) * (axis % x.dim()) + (torch.tensor(places, dtype=torch.long, device=x.device),)]
    return x.contiguous()


ORACLES: dict[str, Function] = {"Slice": _slice}
