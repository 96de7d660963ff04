"""Ranks the kernels that were timed on one case against each other."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from opgauge.records.definition import BACKWARD
from opgauge.records.result import Result, Timing


def with_ranks(results: Sequence[Result]) -> list[Result]:
    """The results, with a `rank` wherever several kernels were judged on a recorded case.

    A kernel that failed any job of the operator, in either pass, gets none. Kernels share a rank unless one's whole
    interval is ahead of the other's. Only results from the same hardware and timer are rivals.
    """
    failed = {_entrant(each) for each in results if each.failed}
    rivals: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for at, result in enumerate(results):
        if result.edge is None:
            rivals[result.case_id, result.hardware, result.timer].append(at)
    ranked = list(results)
    for positions in (each for each in rivals.values() if len(each) > 1):
        own = (at for at in positions if _entrant(results[at]) not in failed)
        timings = {at: timing for at in own if (timing := results[at].timing)}
        by_speedup = all(timing.speedup for timing in timings.values())
        speeds = {at: _speed(timing, by_speedup) for at, timing in timings.items()}
        for at, (_, high) in speeds.items():
            ranked[at] = structs.replace(results[at], rank=1 + sum(low > high for low, _ in speeds.values()))
    return ranked


def _entrant(result: Result) -> tuple[str, str]:
    return result.op.removesuffix(BACKWARD), result.kernel


def _speed(timing: Timing, by_speedup: bool) -> tuple[float, float]:
    """The ends of its interval. Kernels are timed at different moments, and a speedup cancels the drift between."""
    if by_speedup and timing.speedup:
        return timing.speedup_low or timing.speedup, timing.speedup_high or timing.speedup
    return 1 / timing.kernel_s, 1 / timing.kernel_s
