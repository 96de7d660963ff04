"""Turns a run's results into KernelBench's `eval_results.json` and its fast_p scores."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from opgauge.kernels.solutions import RUN_FILE
from opgauge.records.case import Case
from opgauge.records.definition import Form
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import LOADING
from opgauge.records.result import Result, Timing

FAST_P = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)


@dataclass(frozen=True)
class Sample:
    """One solution of one task, with all its results."""

    number: int
    results: list[Result]

    @property
    def recorded(self) -> Result | None:
        return next((each for each in self.results if each.edge is None), None)

    @property
    def trouble(self) -> Result | None:
        """What keeps it from being correct: a failure anywhere, or anything but a pass on the task's own case."""
        troubles = [each for each in self.results if each.failed or (each.edge is None and each.status != "passed")]
        return min(troubles, key=lambda each: each.edge is not None, default=None)

    @property
    def is_correct(self) -> bool:
        return self.recorded is not None and self.trouble is None

    @property
    def timing(self) -> Timing | None:
        return self.recorded.timing if self.recorded and self.is_correct else None


def samples_by_task(cases: Sequence[Case], results: Sequence[Result], level: int | None) -> dict[str, list[Sample]]:
    """For each task of one level, by its id. A task without a solution is there too, since it counts in fast_p."""
    tasks = {case.op: each for case in cases if (each := case.definition) and each.form is Form.KERNELBENCH}
    tasks = {op: each for op, each in tasks.items() if op == each.name}
    levels = sorted({each.level for each in tasks.values() if each.level is not None})
    if level is None and len(levels) > 1:
        raise OpgaugeError(f"the run has tasks of levels {', '.join(map(str, levels))}; choose one with --level")
    tasks = {op: each for op, each in tasks.items() if level in (None, each.level)}
    if not tasks:
        raise OpgaugeError("the run has no KernelBench task" + ("" if level is None else f" of level {level}"))
    by_kernel: dict[str, dict[str, list[Result]]] = {op: defaultdict(list) for op in tasks}
    for result in (each for each in results if each.op in tasks):
        by_kernel[result.op][result.kernel].append(result)
    found = {}
    for op, task in sorted(tasks.items(), key=lambda each: (each[1].problem or 0, each[0])):
        # A built-in peer, such as `compile`, is no one's solution.
        solutions = {name: own for name, own in by_kernel[op].items() if name not in ("aten", "compile")}
        numbers = {name: int(match[3]) for name in solutions if (match := RUN_FILE.fullmatch(PurePath(name).name))}
        if len(set(numbers.values())) < len(solutions):
            numbers = {name: number for number, name in enumerate(sorted(solutions))}
        samples = sorted((Sample(numbers[name], own) for name, own in solutions.items()), key=lambda each: each.number)
        found[op if task.problem is None or str(task.problem) in found else str(task.problem)] = samples
    return found


def eval_results(tasks: dict[str, list[Sample]]) -> dict[str, list[dict[str, Any]]]:
    return {task: list(map(_record, samples)) for task, samples in tasks.items() if samples}


def fast_p(tasks: dict[str, list[Sample]], p: float) -> float:
    """The share of all the tasks whose first sample is correct, with a speedup strictly over `p`."""

    def is_fast(sample: Sample) -> bool:
        speedup = sample.timing and sample.timing.speedup
        return sample.is_correct and (p == 0 or (speedup or 0) > p)

    return sum(bool(samples) and is_fast(samples[0]) for samples in tasks.values()) / len(tasks)


def _record(sample: Sample) -> dict[str, Any]:
    trouble, timing, first = sample.trouble, sample.timing, sample.results[0]
    metadata: dict[str, Any] = {"hardware": first.hardware, "device": first.device}
    if trouble is not None:
        metadata |= {"status": trouble.status, "edge": trouble.edge, "message": trouble.message}
    elif timing is not None:
        metadata |= {"speedup": timing.speedup}
    times = [seconds * 1e3 for seconds in timing.samples["kernel"]] if timing else []
    statistic = {"mean": statistics.fmean, "std": statistics.pstdev, "min": min, "max": max, "num_trials": len}
    stats = {name: of(times) for name, of in statistic.items() if times}  # type: ignore[operator]
    return {
        "sample_id": sample.number,
        "compiled": not (trouble and any(f"while {phase}" in trouble.message for phase in LOADING)),
        "correctness": sample.is_correct,
        "metadata": metadata,
        "runtime": timing.kernel_s * 1e3 if timing else -1.0,
        "runtime_stats": stats and stats | {"hardware": first.hardware, "device": first.device},
    }
