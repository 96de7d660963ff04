"""Decides whether a call that the judge has derived from a definition's case is a fair test."""

import math
from collections.abc import Iterable

from torch import Tensor

from opgauge.judge.accuracy.compare import Target
from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops.domains import Given
from opgauge.records.errors import Unjudgeable

# Eager's median error may be this share of the typical value. Past that, the call is too ill-conditioned to tell much.
ROUGHLY = 0.02


def require_fair(inputs: Inputs, answers: Iterable[tuple[Tensor, Target]]) -> None:
    """`answers` are the baseline's tensors with their targets.

    Right ways to fuse a chain differ on NaN and infinity. So only minus infinity may go in, as a mask, and nothing
    that is not finite may come out.
    """
    drawn = (each.storage for each in inputs.originals if not isinstance(each.domain, Given))
    if not all(bool((each.float() < math.inf).all()) for each in drawn if each.is_floating_point()):
        raise Unjudgeable("right kernels may treat NaN and infinity differently")
    floats = [(actual, target) for actual, target in answers if target.bound is not None and actual.numel()]
    for actual, target in floats:
        if not (target.oracle.isfinite().all() and _wide(actual).isfinite().all()):
            raise Unjudgeable(f"{target.label} is not finite")
    if floats and not any(is_roughly_right(actual, target) for actual, target in floats):
        raise Unjudgeable("the eager reference is far from the oracle")


def is_roughly_right(actual: Tensor, target: Target) -> bool:
    """By the median, which a few flipped choices do not move."""
    if target.bound is None or not actual.numel():
        return True
    step = actual.numel() // 2**16 * 2 + 1
    errors = (_wide(actual.flatten()[::step]) - target.oracle.flatten()[::step]).abs().nan_to_num(0)
    return float(errors.median()) <= max(ROUGHLY, target.bound.rounding) * target.bound.typical


def _wide(tensor: Tensor) -> Tensor:
    """PyTorch has next to no arithmetic in 8-bit floats."""
    return tensor.float() if tensor.element_size() == 1 else tensor
