"""The summary is the text that is printed at the end of a run or of a comparison."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from opgauge.records.case import Case
from opgauge.records.policy import Policy
from opgauge.records.result import Result, Timing, Verdict
from opgauge.records.summary import Summary
from opgauge.records.text import shell_command
from opgauge.report.causes import trouble_groups, unsupported
from opgauge.report.comparison import Comparison
from opgauge.report.listings import score_table
from opgauge.report.rivals import ranking_lines
from opgauge.report.scores import Score, Scorer, scorers
from opgauge.report.text import counted, duration, escape_controls, percent
from opgauge.report.variants import variant_lines, winner_lines

EXAMPLES_SHOWN = 10
MODELS_SHOWN = 3
OTHER_CONDITIONS_SHOWN = 3
_WARNINGS = {
    "accuracy": "passed only because the baseline misses the error bound too",
    "tolerance": "passed only under --tolerance",
    "tf32": "passed at the precision of TF32, which PyTorch also uses for a float32 convolution",
    "tiles": "passed with a NaN, an infinity or a rounding error spread over a tile, as Winograd and FFT spread them",
    "strides": "passed with other strides than the baseline's",
    "constant": "passed on a case whose output hardly depends on its input",
    "timing": "timed with launch gaps, because the call waits for the device",
}


def summary_text(summary: Summary) -> str:
    scored = [part for scorer in scorers(summary.results, summary.cases) for part in _scored(scorer, summary.cases)]
    parts = [*_examples(summary.results), *_unsupported(summary.results), *scored]
    return escape_controls("\n".join(["\n\n".join(parts), *_notes(summary)]))


def unmet_demands(summary: Summary, policy: Policy) -> Iterator[str]:
    """A sentence for each way in which a run falls short of `--fail-on` or `--min-coverage`."""
    by_status: dict[str, list[Result]] = defaultdict(list)
    for result in policy.failures(each for each in summary.results if not each.failed):
        by_status[result.status].append(result)
    for status, results in by_status.items():
        first = escape_controls(f"{results[0].kernel} on {results[0].op}")
        yield f"Failed by --fail-on {status}: {counted(len(results), 'job')} had that status, the first being {first}."
    scores = [scorer.overall() for scorer in scorers(summary.results, summary.cases)] if policy.least_coverage else []
    for score in scores:
        if not policy.is_enough(score.coverage):
            yield (
                f"Failed by --min-coverage {policy.least_coverage:g}%: a kernel passed "
                f"{round(score.coverage * score.cases):,} of the {counted(score.cases, 'case')}, "
                f"which is {percent(score.coverage)}."
            )


def comparison_notes(comparison: Comparison) -> Iterator[str]:
    for name, before, after in comparison.differences:
        yield f"Warning: the environments differ in {name}: {before}, then {after}."
    regressions = sum(change.change == "regression" for change in comparison.changes)
    gains = len(comparison.changes) - regressions
    regressions -= comparison.without_kernel
    changes = f"{counted(regressions, 'regression')}, {counted(gains, 'gain')}"
    yield f"{counted(comparison.shared, 'job')} in both runs: {changes}."
    if comparison.without_kernel:
        lost = counted(comparison.without_kernel, "regression")
        yield f"{lost} from a kernel that is gone: the second run asked for the case, and had none in its place."
    if comparison.untimed:
        yield f"No times to compare for {counted(comparison.untimed, 'job')}."
    for results, which in ((comparison.only_before, "first"), (comparison.only_after, "second")):
        if results:
            failed = sum(result.failed for result in results)
            yield f"Only in the {which} run: {counted(len(results), 'job')}, of which {failed:,} failed."


def _examples(results: Iterable[Result]) -> Iterator[str]:
    """One example of each cause from each kernel, with failures first."""
    groups = trouble_groups(results)
    for group in groups[:EXAMPLES_SHOWN]:
        result, others = group.example, group.other_conditions[:OTHER_CONDITIONS_SHOWN]
        check = f" ({result.check})" if result.check else ""
        where = ", found by the search" if result.condition else f", edge case {result.edge}" if result.edge else ""
        times = f", {len(group.results):,} times" if len(group.results) > 1 else ""
        details = [textwrap.shorten(result.args, 200, placeholder=" ..."), result.message]
        details += [f"Also {'; '.join(others)}."] if others else []
        details += [f"Reproduce: {result.reproduce}"] if result.failed else []
        variant = f", variant {result.variant}" if result.variant else ""
        head = f"{result.status}{check}: {result.kernel} on {result.op}{variant}{where}{times}"
        yield "\n".join([head, *(textwrap.indent(each, "  ") for each in details)])
    if len(groups) > EXAMPLES_SHOWN:
        yield f"Not shown: {counted(len(groups) - EXAMPLES_SHOWN, 'more cause')}."


def _unsupported(results: Iterable[Result]) -> Iterator[str]:
    lines = [f"  {kernel} on {op}: {conditions}" for op, kernel, conditions in unsupported(results)]
    more = [f"  and {counted(len(lines) - EXAMPLES_SHOWN, 'more kernel')}"] if len(lines) > EXAMPLES_SHOWN else []
    if lines:
        yield "\n".join(["Not supported, which is no failure. These decline when:", *lines[:EXAMPLES_SHOWN], *more])


def _scored(scorer: Scorer, cases: Sequence[Case]) -> Iterator[str]:
    overall, results = scorer.overall(), scorer.results
    yield "\n".join(score_table([*scorer.by_operator(), overall], "operator", 1))
    parts = ranking_lines(results), winner_lines(results, cases), variant_lines(results)
    yield from filter(None, map("\n".join, parts))
    yield "\n".join([*_counts(results, overall), *_times(results, overall), *_savings(scorer.by_model())])


def _counts(results: Sequence[Result], overall: Score) -> Iterator[str]:
    statuses = Counter(result.status for result in results)
    yield (
        f"{counted(len(results), 'job')} on {overall.hardware}: "
        + ", ".join(f"{number:,} {status}" for status, number in statuses.most_common())
        + "."
    )
    coverage = f"a kernel passed {percent(overall.coverage)} of the {counted(overall.cases, 'case')}"
    # The pass rate leaves out the jobs that were not judged, so beside any of those it would mislead.
    if overall.not_judged:
        share = percent(overall.passed / len(results))
        yield f"{share} of the jobs passed, with {overall.not_judged:,} not judged; {coverage}."
    else:
        yield f"Pass rate {percent(overall.pass_rate)}; {coverage}."


def _times(results: Sequence[Result], overall: Score) -> Iterator[str]:
    timings = [result.timing for result in results if result.timing]
    if not timings:
        return
    yield f"Speeds are geometric means over passes ({results[0].environment['timer']})."
    if verdicts := Counter(timing.verdict for timing in timings if timing.verdict):
        yield "Verdicts: " + ", ".join(f"{verdicts[name]:,} {name}" for name in get_args(Verdict)) + "."
    if idle := sum(timing.launches_nothing for timing in timings):
        yield f"No device speedup for {counted(idle, 'job')}, whose operator launches nothing."
    if overall.kernel_host_s and overall.baseline_host_s:
        lost = sum(map(_is_lost_on_the_host, timings))
        own, baseline = duration(overall.kernel_host_s), duration(overall.baseline_host_s)
        more = f" That outweighs the gain in {lost:,} of the faster jobs." if lost else ""
        yield f"A call takes the host {own}, and the baseline's {baseline}.{more}"


def _is_lost_on_the_host(timing: Timing) -> bool:
    """In a stream of such calls, each takes the longer of its host time and its device time."""
    baseline_s = max(timing.baseline_s or 0, timing.baseline_host_s or 0)
    return timing.verdict == "faster" and (timing.kernel_host_s or 0) > baseline_s


def _savings(models: list[Score]) -> Iterator[str]:
    """A sentence for each of the models whose time changes most."""
    changed = [(score.saved_share, score) for score in models if score.saved_share is not None]
    for share, score in sorted(changed, key=lambda pair: -abs(pair[1].saved_s or 0))[:MODELS_SHOWN]:
        yield (
            f"{score.name} spends {percent(abs(share))} {'less' if share >= 0 else 'more'} in the cases that passed, "
            f"which are {percent(score.call_coverage)} of its calls here."
        )


def _notes(summary: Summary) -> Iterator[str]:
    results = summary.results
    for kind, number in Counter(kind for result in results for kind in result.warnings).items():
        yield f"Warning: {counted(number, 'job')} {_WARNINGS.get(kind, kind)}."
    if constant := list(dict.fromkeys(result.op for result in results if "constant" in result.warnings)):
        more = f" and {len(constant) - EXAMPLES_SHOWN:,} more" if len(constant) > EXAMPLES_SHOWN else ""
        yield f"A nearly constant answer would be close for {', '.join(constant[:EXAMPLES_SHOWN])}{more}."
    if edges := sum(result.edge is not None for result in results):
        more = f" {summary.moot:,} more did not apply, or the baseline did not pass them." if summary.moot else ""
        yield f"Derived edge cases: {edges:,} of those jobs.{more}"
    if generated := sum(result.generated or 0 for result in results):
        yield f"Among them, the search judged {counted(generated, 'generated call')}; --search sets how many."
    if left := [case.op for case in summary.cases if case.op not in summary.ops_with_kernel]:
        yield f"No kernel for {counted(len(left), 'case')} of {counted(len(set(left)), 'operator')}."
    if summary.resumed:
        yield f"Resumed: {counted(summary.resumed, 'result')} came from the run folder; --rerun judges them again."
    folder = shell_command([summary.folder])
    yield f"Every result: opgauge results {folder}\nEvery model: opgauge scores {folder} --by model"
