"""These statistics turn timed samples into intervals, verdicts and the decision to stop. Nothing here measures."""

import math
import statistics
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from opgauge.records.result import Verdict

# The numbers of rounds at which sampling may stop. Each look is a chance to be misled, so there are few.
LOOKS = (8, 16, 32, 64)
# The chance that one look's interval misses. All the looks together then miss at most 5% of the time.
MISS_RATE = 0.05 / len(LOOKS)
# At those looks the sign test's steps use only 2.7 of those 5 points, which leaves this much at each for a second test.
SECOND_MISS_RATE = 0.0055
# Two runs of the same code differ by about this much, so a smaller gap is called "same".
SAME_WITHIN = 1.03


class Estimate(NamedTuple):
    """A measured value, with the two ends of its confidence interval."""

    value: float
    low: float
    high: float


def median(values: Sequence[float]) -> Estimate:
    """The median, with the sign test's interval, which assumes no distribution. A few values give their whole range."""
    ordered, rank = sorted(values), _rank(len(values))
    return Estimate(statistics.median(ordered), ordered[rank - 1], ordered[-rank])


def speedup(baseline: Sequence[float], kernel: Sequence[float]) -> Estimate:
    """The ratio of the medians. Its interval is the overlap of two.

    One compares round by round, so that drift cancels. The other is Mann and Whitney's, which compares every sample
    with every other, and so is not widened by the few slow ones that each side has.
    """
    value = statistics.median(baseline) / statistics.median(kernel)
    paired = median([base / own for base, own in zip(baseline, kernel, strict=True)])
    ratios, rank = sorted(base / own for base in baseline for own in kernel), _rank_of_all_pairs(len(kernel))
    low, high = max(paired.low, ratios[rank - 1]), min(paired.high, ratios[-rank])
    return Estimate(value, min(low, value), max(high, value))


def verdict(ratio: Estimate, resolution: float = 0.0) -> Verdict:
    """`resolution` is the share of the baseline's time by which the timer's own readings differ from run to run.

    It never hides a difference. It only spares an interval around an equal time from having to be narrower than that.
    """
    if ratio.low > SAME_WITHIN:
        return "faster"
    if ratio.high < 1 / SAME_WITHIN:
        return "slower"
    widest = max(SAME_WITHIN, 1 + resolution) if 1 / SAME_WITHIN <= ratio.value <= SAME_WITHIN else SAME_WITHIN
    return "same" if ratio.low >= 1 / widest and ratio.high <= widest else "unclear"


def is_clear(kernel: Sequence[float], baseline: Sequence[float] | None, resolution_s: float = 0.0) -> bool:
    """Whether sampling may stop. With no baseline, the kernel's own median must be pinned down."""
    if baseline is None:
        own = median(kernel)
        return verdict(Estimate(1, own.low / own.value, own.high / own.value), resolution_s / own.value) == "same"
    return verdict(speedup(baseline, kernel), resolution_s / statistics.median(baseline)) != "unclear"


def geometric_mean(estimates: Sequence[Estimate]) -> Estimate:
    """The mean's interval lets every error go the same way, since one device's errors are not independent."""
    return Estimate(*map(statistics.geometric_mean, zip(*estimates, strict=True)))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """The geometric mean of the values that are not None or 0, or None if there are none."""
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


@cache
def _rank_of_all_pairs(count: int) -> int:
    """By the normal approximation, which errs towards a wider interval this far out."""
    spread = count * math.sqrt((2 * count + 1) / 12)
    return max(round(count**2 / 2 + statistics.NormalDist().inv_cdf(SECOND_MISS_RATE / 2) * spread), 1)


@cache
def _rank(count: int) -> int:
    rank, tail = 0, 1
    while tail / 2**count <= MISS_RATE / 2:
        rank += 1
        tail += math.comb(count, rank)
    return max(rank, 1)
