"""This module turns cases and results into the data that the report's scripts read."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from opgauge.cases.shapes import tensors_of
from opgauge.records.arguments import DTYPES
from opgauge.records.case import Case
from opgauge.records.result import Result
from opgauge.records.text import ends_of
from opgauge.report.causes import unsupported
from opgauge.report.comparison import Comparison
from opgauge.report.page.groups import bare_message, groups_of
from opgauge.report.scores import Scorer, scorers
from opgauge.report.summary import comparison_notes
from opgauge.report.totals import case_totals

# The run folder has the rest. Spelled-out values or a compiler's output can take tens of kilobytes.
LONGEST_TEXT = 1500
_FIGURES = (
    *("kernel_s", "baseline_s", "floor_s", "kernel_host_s", "baseline_host_s"),
    *("speedup", "speedup_low", "speedup_high", "over_floor", "gb_per_s", "tflop_per_s"),
)


@dataclass(frozen=True)
class Changes:
    """What changed since the run that is called `before`."""

    before: str
    comparison: Comparison


@dataclass(frozen=True)
class Contents:
    """What a report is about. With no results, it shows the cases alone."""

    title: str
    cases: Sequence[Case]
    results: Sequence[Result] = ()
    # A run that was stopped has no result for some of these.
    ops_with_kernel: Collection[str] = ()
    unfinished_jobs: int = 0
    changes: Changes | None = None


def page_data(contents: Contents) -> dict[str, Any]:
    cases, results = contents.cases, contents.results
    models = {model: at for at, model in enumerate(sorted({model for case in cases for model in case.models}))}
    positions = {case.id: at for at, case in enumerate(cases)}
    is_mixed = len({result.hardware for result in results}) > 1
    data = {
        "title": contents.title,
        "models": list(models),
        "dtypes": {name: dtype.name for name, dtype in DTYPES.items()},
        "cases": [_case(case, models) for case in cases],
        "definitions": _definitions(cases),
        "results": [
            _result(result, cases[positions[result.case_id]])
            | {"case": positions[result.case_id]}
            | ({"hardware": result.hardware} if is_mixed else {})
            for result in results
        ],
    }
    if not results:
        return data | {"byOperator": case_totals(cases, "operator"), "byModel": case_totals(cases, "model")}
    return data | {
        "scores": [_scores(scorer, cases) for scorer in scorers(results, cases)],
        "opsWithKernel": sorted({*contents.ops_with_kernel, *(result.op for result in results)}),
        "unfinishedJobs": contents.unfinished_jobs,
        "references": sorted({result.kernel for result in results if _is_reference(result)}),
        "groups": [group._asdict() for group in groups_of(results)],
        "unsupported": [{"op": op, "kernel": kernel, "when": when} for op, kernel, when in unsupported(results)],
        "changes": contents.changes and _changes(contents.changes),
    }


def _case(case: Case, models: dict[str, int]) -> dict[str, Any]:
    record = {"id": case.id, "op": case.op, "count": case.count, "nbytes": case.nbytes, "name": case.name}
    return _filled(record | _arguments(case.args) | {"calls": [(models[name], calls) for name, calls in case.calls]})


def _arguments(args: str) -> dict[str, Any]:
    """Where the text is cut, the tensors are listed too, so that a search still finds every shape."""
    if len(args) <= LONGEST_TEXT:
        return {"args": args}
    tensors = dict.fromkeys(f"T({shape}, {dtype})" for shape, dtype in tensors_of(args))
    return {"args": _short(args), "tensors": " ".join(tensors)}


def _definitions(cases: Sequence[Case]) -> dict[str, dict[str, str]]:
    """By operator, so a backward pass has an entry of its own."""
    return {
        case.op: {"name": own.name, "form": own.form, "source": case.source}
        for case in cases
        if (own := case.definition)
    }


def _result(result: Result, case: Case) -> dict[str, Any]:
    named = ("kernel", "status", "edge", "check", "condition", "variant", "rank", "reproduce")
    record = {name: getattr(result, name) for name in named}
    record |= {} if result.args == case.args else _arguments(result.args)
    record |= {"message": _short(bare_message(result)), "warnings": result.warnings or None}
    if timing := result.timing:
        record |= {name: float(f"{value:.4g}") for name in _FIGURES if (value := getattr(timing, name))}
        record |= {"peak": timing.kernel_peak_bytes, "baseline_peak": timing.baseline_peak_bytes}
        record |= {"verdict": timing.verdict, "bound": timing.bound, "idle": timing.launches_nothing or None}
        record["intensity"] = float(f"{timing.flops / timing.nbytes:.3g}") if timing.flops and timing.nbytes else None
    return _filled(record)


def _is_reference(result: Result) -> bool:
    """Whether its kernel is one of the library's plain PyTorch references."""
    return result.kernel.endswith("_implementation_torch") and " --kernels library " in result.reproduce


def _scores(scorer: Scorer, cases: Sequence[Case]) -> dict[str, Any]:
    results, left = scorer.results, _left_to_save(cases, scorer.results)
    operators = [
        structs.asdict(score)
        | {"left_s": left.get((score.name, score.kernel)), "is_chosen": scorer.chosen[score.name] == score.kernel}
        for score in scorer.by_operator()
    ]
    chosen = [result for result in results if scorer.chosen[result.op] == result.kernel]
    timings = [result.timing for result in results if result.timing]
    return {
        "environments": sorted({f"{each.hardware}: {each.environment.get('timer', each.device)}" for each in results}),
        "overall": scorer.overall(),
        # A mean over rival kernels would describe none of them.
        "chosen": Scorer(chosen, cases).overall() if len(chosen) < len(results) else None,
        "byOperator": operators,
        "byModel": scorer.by_model(),
        "bandwidth": max((each.nbytes / each.memory_s for each in timings if each.memory_s), default=0),
        "matrixRate": max(
            (each.flops / each.compute_s for each in timings if each.flops and each.compute_s), default=0
        ),
    }


def _left_to_save(cases: Sequence[Case], results: Sequence[Result]) -> dict[tuple[str, str | None], float]:
    """The time between the floor and the quicker of kernel and baseline, summed over the recorded calls."""
    counts = {case.id: case.count for case in cases}
    left: dict[tuple[str, str | None], float] = defaultdict(float)
    for result in results:
        if (timing := result.timing) and timing.nbytes:
            best_s = min(timing.kernel_s, timing.baseline_s or timing.kernel_s)
            left[result.op, result.kernel] += counts[result.case_id] * max(best_s - timing.floor_s, 0)
    return left


def _changes(changes: Changes) -> dict[str, Any]:
    return {
        "before": changes.before,
        "notes": list(comparison_notes(changes.comparison)),
        "rows": [structs.replace(each, args=_short(each.args)) for each in changes.comparison.changes],
    }


def _filled(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value not in (None, "")}


def _short(text: str) -> str:
    return ends_of(text, LONGEST_TEXT)
