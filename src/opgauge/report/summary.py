"""The text at the end of a run."""

import shlex
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opgauge.model.result import Result
from opgauge.model.summary import Summary
from opgauge.report.text import counted, inert, ratio, table_lines

EXAMPLES_SHOWN = 10
_WARNINGS = {
    "accuracy": "passed only because the baseline misses the error bound too",
    "strides": "passed with other strides than the baseline's",
    "timing": "timed with launch gaps, because the call waits for the device",
}


def summary_text(summary: Summary) -> str:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in summary.results:
        groups[result.op, result.kernel].append(result)
    groups = dict(sorted(groups.items()))
    sections = [*_examples(groups.values()), "\n".join(_table(groups)), "\n".join(_notes(summary))]
    return inert("\n\n".join(sections))


def _examples(groups: Iterable[list[Result]]) -> Iterator[str]:
    """One of each kind of trouble from each kernel, failures first."""
    firsts: dict[tuple[object, ...], Result] = {}
    for result in (result for group in groups for result in group if result.status != "passed"):
        firsts.setdefault((result.op, result.kernel, result.status, result.check), result)
    for result in sorted(firsts.values(), key=lambda result: not result.failed)[:EXAMPLES_SHOWN]:
        check = f" ({result.check})" if result.check else ""
        edge = f", edge case {result.edge}" if result.edge else ""
        args = textwrap.shorten(result.args, 200, placeholder=" ...")
        details = f"{args}\n{result.message}" + (f"\nReproduce: {result.reproduce}" if result.failed else "")
        yield f"{result.status}{check}: {result.kernel} on {result.op}{edge}\n{textwrap.indent(details, '  ')}"


def _table(groups: dict[tuple[str, str], list[Result]]) -> Iterator[str]:
    everything = [result for group in groups.values() for result in group]
    rows = [
        ["operator", "kernel", "passed", "failed", "not judged", "speedup", "GB/s", "over floor"],
        *([op, kernel, *_figures(group)] for (op, kernel), group in groups.items()),
        ["all", "", *_figures(everything)],
    ]
    shown = [0, 1] if len({op for op, _ in groups}) < len(groups) else [0]
    figures = [2, 3, 4, 5, 6, 7] if any(result.timing for result in everything) else [2, 3, 4]
    if not any(result.timing and result.timing.speedup for result in everything):
        figures = [column for column in figures if column != 5]
    return table_lines([[row[i] for i in shown + figures] for row in rows], right=range(len(shown), 8))


def _figures(results: Sequence[Result]) -> list[str]:
    passed, failed = sum(each.status == "passed" for each in results), sum(each.failed for each in results)
    timings = [result.timing for result in results if result.timing]
    bandwidth = _geometric_mean(timing.gb_per_s for timing in timings)
    return [
        *map(str, (passed, failed, len(results) - passed - failed)),
        ratio(_geometric_mean(timing.speedup for timing in timings)),
        "" if bandwidth is None else f"{bandwidth:,.1f}",
        ratio(_geometric_mean(timing.over_floor for timing in timings)),
    ]


def _geometric_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None


def _notes(summary: Summary) -> Iterator[str]:
    results, environment = summary.results, summary.environment
    statuses = Counter(result.status for result in results)
    yield (
        f"{counted(len(results), 'job')} on {environment.hardware}: "
        + ", ".join(f"{number:,} {status}" for status, number in statuses.most_common())
        + "."
    )
    if any(result.timing for result in results):
        yield f"Figures are geometric means over passes ({environment.timer})."
    for kind, number in Counter(kind for result in results for kind in result.warnings).items():
        yield f"Warning: {counted(number, 'job')} {_WARNINGS.get(kind, kind)}."
    if edges := sum(result.edge is not None for result in results):
        more = f" {summary.moot:,} more did not apply, or the baseline did not pass them." if summary.moot else ""
        yield f"Derived edge cases: {edges:,} of those jobs.{more}"
    if summary.without_kernel:
        ops = len({case.op for case in summary.without_kernel})
        yield f"No kernel for {counted(len(summary.without_kernel), 'case')} of {counted(ops, 'operator')}."
    if summary.resumed:
        yield f"Resumed: {counted(summary.resumed, 'result')} came from the run folder; --rerun judges them again."
    yield f"Every result: opgauge results {shlex.quote(summary.folder)}"
