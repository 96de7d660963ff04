"""This module allows for convolution algorithms that work on whole tiles of an image, such as Winograd and FFT.

Such an algorithm mixes all the pixels of a tile, and relies on most of them cancelling again. So a NaN or an infinity
spreads over the tile, and so do the rounding errors of a large pixel. An FFT's tile can be a whole plane, which is one
channel of one image, so the plane is the limit here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opgauge.judge.accuracy.bound import typical_size
from opgauge.judge.accuracy.compare import Target

# Gives the oracle's answer after a function has been applied to each of the call's tensors.
AskOracle = Callable[[Callable[[Tensor], Tensor]], Tensor]


def tiled_target(actual: Tensor, target: Target, inputs: Sequence[Tensor], ask_oracle: AskOracle) -> Target:
    """Returns what `actual` should hold, if a tiled algorithm computed it from `inputs`."""
    bound, oracle = target.bound, target.oracle
    if bound is None or bound.magnitude is None or oracle.is_complex():
        return target
    if all(each.isfinite().all() for each in inputs):
        # A filter's taps are mixed too, so one large tap leaves its errors even where it meets only padding.
        terms = bound.magnitude if bound.coherence is None else ask_oracle(lambda each: _plane_maximum(each.abs()))
        return replace(target, bound=replace(bound, magnitude=_plane_maximum(terms)))
    # On tensors of ones the oracle counts each element's terms, and a marked input raises the count where it is read.
    counts = ask_oracle(torch.ones_like)

    def reached(marks: Callable[[Tensor], Tensor]) -> Tensor:
        return ask_oracle(lambda each: marks(~each.isfinite()).to(each.dtype) + 1) > counts + 0.5

    # Padding is no input, so a kernel is free to multiply it by an infinite weight or to skip it.
    required = reached(lambda marks: marks)
    allowed = _plane_maximum(reached(_plane_maximum) | ~oracle.isfinite())
    finite = ask_oracle(lambda each: each.nan_to_num(0, 0, 0))
    magnitude = _plane_maximum(ask_oracle(lambda each: each.nan_to_num(0, 0, 0).abs()))
    # With more than one term, the comparison lets any non-finite value match any other.
    bound = replace(bound, typical=typical_size(finite), magnitude=magnitude, terms=max(bound.terms, 2))
    expected = finite.masked_fill(allowed & ~actual.isfinite().to(allowed.device), math.nan).where(~required, oracle)
    return Target(target.label, expected, bound)


def _plane_maximum(tensor: Tensor) -> Tensor:
    """Gives each element the largest value that shares its first two indices."""
    if tensor.dim() < 3 or not tensor.numel():
        return tensor
    return tensor.amax(tuple(range(2, tensor.dim())), keepdim=True).expand_as(tensor)
