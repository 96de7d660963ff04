"""From raw samples to a speedup and a verdict. Nothing here measures."""

import math
import statistics
from collections.abc import Sequence

from opgauge.model.result import Timing, Verdict

CONFIDENCE = 0.95
# Two runs of the same code differ by about this much, so a smaller gap is called "same".
SAME_WITHIN = 1.03


def summarise(samples: dict[str, list[float]], nbytes: int) -> Timing:
    """`samples` holds one time a round for "kernel", "floor" and, where there is one, "baseline"."""
    kernel, baseline = samples["kernel"], samples.get("baseline")
    kernel_s = statistics.median(kernel)
    baseline_s = statistics.median(baseline) if baseline else None
    return Timing(
        kernel_s=kernel_s,
        baseline_s=baseline_s,
        floor_s=statistics.median(samples["floor"]),
        speedup=baseline_s / kernel_s if baseline_s else None,
        verdict=verdict(baseline, kernel) if baseline else None,
        nbytes=nbytes,
        samples=samples,
    )


def verdict(baseline: Sequence[float], kernel: Sequence[float]) -> Verdict:
    """Compares round by round, so that drift which slows both sides cancels."""
    low, high = median_interval([base / own for base, own in zip(baseline, kernel, strict=True)])
    if low > SAME_WITHIN:
        return "faster"
    if high < 1 / SAME_WITHIN:
        return "slower"
    return "same" if low >= 1 / SAME_WITHIN and high <= SAME_WITHIN else "unclear"


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's interval, which assumes no distribution. Under six values it is unbounded."""
    count = len(values)
    rank, tail = 0, 1
    while tail / 2**count <= (1 - CONFIDENCE) / 2:
        rank += 1
        tail += math.comb(count, rank)
    if rank == 0:
        return -math.inf, math.inf
    ordered = sorted(values)
    return ordered[rank - 1], ordered[-rank]
