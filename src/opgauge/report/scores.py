"""This module sums a run's results up as scores: by operator, by model and overall."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from opgauge import stats
from opgauge.records.case import Case
from opgauge.records.result import Result, Timing

GROUPINGS = ("operator", "model")


class Score(Struct, frozen=True, kw_only=True):
    """A score holds the figures for one operator, one model or a whole run.

    Only a pass has a time, so a failure is in no mean. It lowers `pass_rate`, `coverage` and `perf_at_p`.
    A job that was delegated, declined or skipped is `not_judged`, and `pass_rate` leaves it out.
    """

    name: str
    kernel: str | None
    passed: int
    failed: int
    not_judged: int
    pass_rate: float | None
    cases: int
    coverage: float
    call_coverage: float | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    perf_at_p: float | None
    baseline_s: float | None
    saved_s: float | None
    saved_share: float | None
    over_floor: float | None
    gb_per_s: float | None
    kernel_host_s: float | None
    baseline_host_s: float | None
    hardware: str
    # The kernels' peak memory as a share of the baseline's, where that was measured.
    peak_memory_share: float | None = None


def scorers(results: Sequence[Result], cases: Sequence[Case], p: float = 1.0) -> list["Scorer"]:
    """A scorer for each kind of hardware, with the cases that were judged there or were judged nowhere."""
    by_hardware: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_hardware[result.hardware].append(result)
    anywhere = {result.case_id for result in results if result.edge is None}
    made = []
    for _, own in sorted(by_hardware.items()):
        elsewhere = anywhere - {result.case_id for result in own if result.edge is None}
        made.append(Scorer(own, [case for case in cases if case.id not in elsewhere], p))
    return made


class Scorer:
    """A scorer computes the scores of the results from one kind of hardware.

    `cases` includes those that have no kernel. `p` is the speedup that perf@p asks for.
    """

    def __init__(self, results: Sequence[Result], cases: Iterable[Case], p: float = 1.0) -> None:
        self.results, self.hardware, self._p = results, results[0].hardware, p
        self._cases = {case.id: case for case in cases}
        self._by_kernel: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in results:
            self._by_kernel[result.op, result.kernel].append(result)
        # A model runs one kernel for an operator: the one with the fewest failures, and of those the fastest.
        whole = [key for key in self._by_kernel if not self._is_a_setting(*key)]
        ranked = sorted(whole, key=lambda key: self._rank(self._by_kernel[key]))
        self.chosen = dict(ranked)

    def overall(self) -> Score:
        return self._score("all", None, self.results, {id: case.count for id, case in self._cases.items()})

    def by_operator(self) -> list[Score]:
        """A score for each kernel of each operator."""
        calls: dict[str, dict[str, int]] = defaultdict(dict)
        for case in self._cases.values():
            calls[case.op][case.id] = case.count
        return [
            self._score(op, kernel, self._by_kernel[op, kernel], calls[op]) for op, kernel in sorted(self._by_kernel)
        ]

    def by_model(self) -> list[Score]:
        calls: dict[str, dict[str, int]] = defaultdict(dict)
        for case in self._cases.values():
            for model, count in case.calls:
                calls[model][case.id] = count
        results: dict[str, list[Result]] = defaultdict(list)
        for result in self.results:
            if result.edge is None and self.chosen[result.op] == result.kernel:
                for model in self._cases[result.case_id].models:
                    results[model].append(result)
        return [self._score(model, None, results[model], calls[model]) for model in sorted(calls)]

    def _is_a_setting(self, op: str, kernel: str) -> bool:
        """Whether it is a variant or a setting of a package that was also judged as it is. It may take few cases."""
        package, _, setting = kernel.partition("#")
        return bool(setting) and (op, package) in self._by_kernel

    def _rank(self, results: list[Result]) -> tuple[int, float]:
        saved = sum(self._cases[id].count * (base - own) for id, base, own in _paired_times(results))
        return -sum(result.failed for result in results), saved

    def _score(self, name: str, kernel: str | None, results: Sequence[Result], calls: Mapping[str, int]) -> Score:
        passed, failed = sum(each.status == "passed" for each in results), sum(each.failed for each in results)
        used = [each for each in results if each.edge is None and each.kernel == (kernel or self.chosen[each.op])]
        covered = [each.case_id for each in used if each.status == "passed"]
        timings = [each.timing for each in results if each.timing]
        speedups = [estimate for timing in timings if (estimate := _speedup(timing))]
        mean = stats.geometric_mean(speedups) if speedups else None
        times = [(calls[id] * base, calls[id] * (base - own)) for id, base, own in _paired_times(used)]
        baseline_s, saved_s = map(sum, zip(*times, strict=True)) if times else (None, None)
        without_time = sum(each.edge is None and each.status != "passed" for each in results)
        return Score(
            name=name,
            kernel=kernel,
            passed=passed,
            failed=failed,
            not_judged=len(results) - passed - failed,
            pass_rate=_share(passed, passed + failed),
            cases=len(calls),
            coverage=_share(len(covered), len(calls)) or 0.0,
            call_coverage=_share(sum(calls[id] for id in covered), sum(calls.values())),
            speedup=mean.value if mean else None,
            speedup_low=mean.low if mean else None,
            speedup_high=mean.high if mean else None,
            perf_at_p=_share(sum(each.low > self._p for each in speedups), len(speedups) + without_time)
            if speedups or not passed
            else None,
            baseline_s=baseline_s,
            saved_s=saved_s,
            saved_share=_share(saved_s or 0.0, baseline_s or 0.0),
            over_floor=stats.mean_of_known(each.over_floor for each in timings),
            gb_per_s=stats.mean_of_known(each.gb_per_s for each in timings),
            kernel_host_s=stats.mean_of_known(each.kernel_host_s for each in timings),
            baseline_host_s=stats.mean_of_known(each.baseline_host_s for each in timings),
            hardware=self.hardware,
            peak_memory_share=stats.mean_of_known(each.peak_memory_share for each in timings),
        )


def _speedup(timing: Timing) -> stats.Estimate | None:
    if timing.speedup is None:
        return None
    return stats.Estimate(timing.speedup, timing.speedup_low or timing.speedup, timing.speedup_high or timing.speedup)


def _paired_times(results: Iterable[Result]) -> Iterator[tuple[str, float, float]]:
    """The case, the baseline's time and the kernel's. A call that launches nothing takes none of the device's."""
    for result in results:
        timing = result.timing
        if timing and timing.baseline_s is not None and timing.verdict is not None:
            yield result.case_id, 0.0 if timing.launches_nothing else timing.baseline_s, timing.kernel_s


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
