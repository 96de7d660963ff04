"""This module allows for a shading language whose built-in functions are less accurate than its dtypes."""

from dataclasses import replace

import torch

from opgauge.judge.accuracy.compare import Target
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import Operator

# Near a pole or after a cancellation, the specification permits nearly anything. A kernel must do better than that.
MOST_ERROR = 0.05
# The formula counts only where it is this close to the oracle, and so has read the call's arguments rightly.
SAME_FORMULA = 1e-5


def builtin_target(actual: torch.Tensor, target: Target, operator: Operator, call: Call) -> Target | None:
    """Returns the target with the oracle moved towards `actual`, by no more than the built-in functions may err.

    Their errors are not random, so they are taken out before the usual bound and its test of the mean are applied.
    """
    bound, oracle = target.bound, target.oracle
    if operator.builtin_error is None or bound is None or bound.dtype not in (torch.float32, torch.float16):
        return None
    value, error = operator.builtin_error(operator.bind(call.positional, call.keyword), bound.dtype)
    if value.shape != oracle.shape:
        return None
    size = oracle.abs() + bound.typical
    applies = ((value - oracle).abs() <= SAME_FORMULA * size) & error.isfinite()
    reach = error.minimum(MOST_ERROR * size).where(applies, 0) * bound.factor
    return replace(target, oracle=oracle + (actual - oracle).nan_to_num(0).clamp(-reach, reach))
