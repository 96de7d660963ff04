"""This module computes BackendBench's three scores. Unlike opgauge's own, they count a failed case as 1.0x."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from opgauge.records.result import Result


@dataclass(frozen=True)
class OperatorResults:
    """The results of the one kernel that is scored for an operator."""

    # The operator's name, without `aten.`
    name: str
    results: list[Result]

    @property
    def passes(self) -> int:
        return sum(result.status == "passed" for result in self.results)

    @property
    def is_correct(self) -> bool:
        return self.passes == len(self.results) > 0

    @property
    def speedups(self) -> list[float]:
        return [counted_speedup(result) or 1.0 for result in self.results] or [1.0]


def counted_speedup(result: Result) -> float | None:
    """None for a job that has no time. An `unclear` speedup may be far off, so it counts as no change."""
    if result.timing is None:
        return None
    return 1.0 if result.timing.verdict == "unclear" else result.timing.speedup or 1.0


def by_operator(results: Iterable[Result], attempted: Iterable[str] = ()) -> list[OperatorResults]:
    """The results of each operator's first kernel by name, since BackendBench loads no other.

    A skip is not the kernel's doing, and is left out. An `attempted` operator counts even if it has no kernel.
    """
    kernels: dict[str, dict[str, list[Result]]] = {op: {} for op in attempted}
    for result in results:
        if result.status != "skipped":
            kernels.setdefault(result.op, {}).setdefault(result.kernel, []).append(result)
    return [
        OperatorResults(op.removeprefix("aten."), own[min(own)] if own else []) for op, own in sorted(kernels.items())
    ]


def score_lines(operators: Sequence[OperatorResults], p: float) -> list[str]:
    speedups = [geometric_mean(each.speedups) for each in operators]
    winners = [each.is_correct and speedup > p for each, speedup in zip(operators, speedups, strict=True)]
    correctness = fmean(each.is_correct for each in operators)
    # Scripts look for these very words.
    return [
        f"correctness score (mean pass rate over all operators): {correctness:.2f}",
        f"performance score (geomean speedup over all operators): {geometric_mean(speedups):.2f}",
        f"perf@p score (rate of correct samples with a speedup greater than p, p={p}): {fmean(winners):.2f}",
    ]
