"""The baseline-relative tolerance: where the baseline misses the bound too, a kernel about as accurate passes."""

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


def tolerating_error(actual: torch.Tensor, target: Target, baseline_runs: Iterator[torch.Tensor]) -> Error | None:
    """The error of a run of the baseline that is about as far off as `actual`, if there is one."""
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


def _excess(actual: torch.Tensor, baseline: torch.Tensor, target: Target) -> float:
    """How many times the baseline's error this is, by whichever measure it is beyond the bound."""
    own, stock = (measure_error(each, target, tolerated=baseline) for each in (actual, baseline))
    if target.bound is not None and stock.rms > USABLE_ERROR * target.bound.signal:
        from_baseline = measure_error(actual, replace(target, oracle=baseline.to(target.oracle.dtype)))
        return 1 if from_baseline.is_within_bound else math.inf
    measures = [(own.worst, stock.worst, 1), (own.rms, stock.rms, own.rms_limit)]
    return max((mine / theirs if theirs else math.inf for mine, theirs, limit in measures if mine > limit), default=0)
