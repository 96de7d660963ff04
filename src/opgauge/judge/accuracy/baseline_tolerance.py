"""The baseline-relative tolerance lets a kernel miss the bound where the baseline misses it about as far.

This module compares only the sizes of the two errors. `checks/probes.py` then tests that they are of one kind.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from opgauge.judge.accuracy.compare import Error, Target, measure_error, same_values

# The baseline's own error varies this much with the order of its sums.
BASELINE_FACTOR = 2
# An RMS error that is a larger share of the values themselves is no yardstick: twice it would pass zeros.
USABLE_ERROR = 0.25
# A baseline that adds with atomics has another error on each run, so it is run again until one is as far off as
# the kernel, unless that is hopeless.
MOST_RUNS = 100
HOPELESS_FACTOR = 8
# Any other baseline has one error for these inputs, which may be small by luck. So it is tried on other values.
MOST_OTHER_DRAWS = 16
# With few sums, and long ones, an imprecise baseline may even meet the bound by luck.
FEW_SUMS = 256
LONG_SUM = 128


def tolerating_error(actual: torch.Tensor, target: Target, baseline_runs: Iterator[torch.Tensor]) -> Error | None:
    """Returns the error of a run of the baseline that is about as far off as `actual`, if there is one."""
    previous = None
    for baseline in islice(baseline_runs, MOST_RUNS):
        if previous is not None and same_values(baseline, previous):
            return None
        excess, error = _excess(actual, baseline, target), measure_error(baseline, target)
        if excess <= BASELINE_FACTOR and not error.is_within_bound:
            return error
        if excess > HOPELESS_FACTOR:
            return None
        previous = baseline
    return None


def tolerating_error_elsewhere(
    error: Error, baseline: torch.Tensor, target: Target, other_draws: Iterator[tuple[torch.Tensor, Target]]
) -> Error | None:
    """Returns an error of the baseline's on other values that is beyond the bound and about as large as `error`."""
    here, bound = measure_error(baseline, target), target.bound
    if bound is None or not _is_yardstick(here, target) or error.rms > BASELINE_FACTOR * USABLE_ERROR * bound.signal:
        return None
    may_be_lucky = baseline.numel() < FEW_SUMS and bound.terms >= LONG_SUM
    if not may_be_lucky and (here.is_within_bound or error.factor > HOPELESS_FACTOR * here.factor):
        return None
    for answer, other in islice(other_draws, MOST_OTHER_DRAWS):
        stock = measure_error(answer, other)
        if not stock.is_within_bound and _is_yardstick(stock, other) and _times(error, stock) <= BASELINE_FACTOR:
            return stock
    return None


def _is_yardstick(stock: Error, target: Target) -> bool:
    return target.bound is not None and stock.rms <= USABLE_ERROR * target.bound.signal


def _excess(actual: torch.Tensor, baseline: torch.Tensor, target: Target) -> float:
    """Returns the kernel's error as a multiple of the baseline's, on the same inputs."""
    own, stock = (measure_error(each, target, tolerated=baseline) for each in (actual, baseline))
    if target.bound is not None and stock.rms > USABLE_ERROR * target.bound.signal:
        from_baseline = measure_error(actual, replace(target, oracle=baseline.to(target.oracle.dtype)))
        return 1 if from_baseline.is_within_bound else math.inf
    return _times(own, stock)


def _times(own: Error, stock: Error) -> float:
    """Divides one error by another, by whichever measure is beyond the bound."""
    measures = [(own.worst, stock.worst, 1), (own.rms, stock.rms, own.rms_limit)]
    return max((mine / theirs if theirs else math.inf for mine, theirs, limit in measures if mine > limit), default=0)
