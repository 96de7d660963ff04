"""The summary is the text that is printed at the end of a run or of a comparison."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from opgauge.records.policy import Policy
from opgauge.records.result import Result, Timing, Verdict
from opgauge.records.summary import Summary
from opgauge.records.text import shell_command
from opgauge.records.timers import count_the_same
from opgauge.report.blocks import Block, Legend, Sentences, Table, Verbatim, written
from opgauge.report.causes import trouble_groups, unsupported
from opgauge.report.comparison import Comparison
from opgauge.report.listings import score_table
from opgauge.report.rivals import ranking_lines
from opgauge.report.scores import Score, Scorer, scorers
from opgauge.report.text import counted, duration, escape_controls, listed, percent, ratio, table_lines
from opgauge.report.variants import variant_lines, winner_lines

EXAMPLES_SHOWN = 10
KERNELS_NAMED = 3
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
    "throttled": "timed while the GPU's clock was throttled",
    "shared": "timed while another program had the GPU open",
    "graph": "passed but got no time, because a CUDA graph cannot replay the baseline",
}
_COLUMNS = {
    "passed": "jobs, each of which is one kernel on a case, on an edge case or on a batch of generated calls",
    "not judged": "jobs that the kernel declined or delegated to PyTorch, or that opgauge had to skip",
    "coverage": "the share of the selected cases that passed",
    "speedup": "the baseline's time over the kernel's, as a geometric mean over the passes; above 1 is faster",
    "interval": "the range in which that speedup lies, given the noise",
    "perf@1": "the share of the cases on which the kernel is right and surely faster",
    "time saved": "how much of the baseline's time is saved, with each case counted as often as it is called",
    "host": "the time that a call takes the CPU, which the speedup leaves out",
    "GB/s": "the bytes that the operator must move, over the kernel's time",
    "over floor": "the kernel's time over the least that the hardware allows",
    "peak memory": "the most memory that the kernel holds, as a share of the baseline's",
}
_REFERENCES = (
    "On a CPU, the library's kernels are PyTorch references, which are written to be read and not to be fast. "
    "Its Triton kernels need a GPU."
)


def summary_text(summary: Summary, format: str = "text", unmet: Sequence[str] = ()) -> str:
    """The answer comes first, and then its evidence. `unmet` has the sentences of `unmet_demands`."""
    scored = [(scorer, scorer.overall()) for scorer in scorers(summary.results, summary.cases)]
    answer = [_headline(summary.results), *unmet]
    for scorer, overall in scored:
        answer += [*_counts(scorer.results, overall), *_speed(scorer.results, overall)]
    blocks: list[Block] = [Sentences(answer + [_REFERENCES] * summary.has_references), *_examples(summary.results)]
    blocks.append(Verbatim(list(_unsupported(summary.results))))
    for scorer, overall in scored:
        blocks += _scores(scorer, overall, summary)
    return written([*blocks, Sentences(list(_notes(summary))), Verbatim(list(_next_commands(summary)))], format)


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
        if any(name == "timer" and not count_the_same(*timers) for name, *timers in comparison.differences):
            yield "Times and speedups from different timers cannot be compared; use one --timer for both runs."
    for results, which in ((comparison.only_before, "first"), (comparison.only_after, "second")):
        if results:
            failed = sum(result.failed for result in results)
            yield f"Only in the {which} run: {counted(len(results), 'job')}, of which {failed:,} failed."


def _headline(results: Sequence[Result]) -> str:
    kernels = {(each.op, each.kernel) for each in results}
    failed = list(dict.fromkeys(f"{each.kernel} on {each.op}" for each in results if each.failed))
    if failed:
        more = [f"{len(failed) - KERNELS_NAMED:,} more"] if len(failed) > KERNELS_NAMED else []
        subject = f"{len(failed):,} of the {len(kernels):,} kernels" if len(kernels) > 1 else "The kernel"
        return f"{subject} failed: {listed(failed[:KERNELS_NAMED] + more)}."
    passed = {(each.op, each.kernel) for each in results if each.status == "passed"}
    if not passed:
        return "Nothing was judged."
    if passed != kernels:
        return f"No kernel failed, but {len(kernels - passed):,} of the {len(kernels):,} could not be judged at all."
    subject = f"All {len(kernels):,} kernels" if len(kernels) > 1 else "The kernel"
    is_whole = all(each.status == "passed" for each in results)
    return f"{subject} passed every job{'' if is_whole else ' that was judged'}."


def _examples(results: Iterable[Result]) -> Iterator[Block]:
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
        yield Verbatim([head, *(textwrap.indent(each, "  ") for each in details)])
    if len(groups) > EXAMPLES_SHOWN:
        yield Sentences([f"Not shown: {counted(len(groups) - EXAMPLES_SHOWN, 'more cause')}."])


def _unsupported(results: Iterable[Result]) -> Iterator[str]:
    lines = [f"  {kernel} on {op}: {conditions}" for op, kernel, conditions in unsupported(results)]
    more = [f"  and {counted(len(lines) - EXAMPLES_SHOWN, 'more kernel')}"] if len(lines) > EXAMPLES_SHOWN else []
    if lines:
        yield from ["Not supported, which is no failure. These decline when:", *lines[:EXAMPLES_SHOWN], *more]


def _scores(scorer: Scorer, overall: Score, summary: Summary) -> Iterator[Block]:
    results, table = scorer.results, score_table([*scorer.by_operator(), overall], "operator", 1)
    yield from (table, _legend(table))
    for lines in ranking_lines(results), winner_lines(results, summary.cases), variant_lines(results):
        yield Verbatim(list(lines))
    # Nobody would run a model on the references.
    savings = () if summary.has_references else _savings(scorer.by_model())
    yield Sentences([*_times(results, overall), *savings])


def _legend(table: Table) -> Legend:
    shown = [name for name, *cells in zip(*table.rows, strict=True) if any(cells)]
    return Legend([(name, _COLUMNS[name]) for name in shown if name in _COLUMNS])


def _counts(results: Sequence[Result], overall: Score) -> Iterator[str]:
    def by_status(members: Iterable[Result]) -> str:
        counts = Counter(each.status for each in members).most_common()
        return ", ".join(f"{number:,} {status}" for status, number in counts)

    parts = [f"{overall.passed:,} passed"]
    if overall.failed:
        parts.append(f"{overall.failed:,} failed ({by_status(each for each in results if each.failed)})")
    if overall.not_judged:
        others = by_status(each for each in results if each.status != "passed" and not each.failed)
        parts.append(f"{overall.not_judged:,} {'was' if overall.not_judged == 1 else 'were'} not judged ({others})")
    yield f"Of {counted(len(results), 'job')} on {overall.hardware}, {listed(parts)}."
    if any(each.edge is None for each in results):
        covered = round(overall.coverage * overall.cases)
        yield f"A kernel passed {covered:,} of the {counted(overall.cases, 'selected case')}."


def _speed(results: Sequence[Result], overall: Score) -> Iterator[str]:
    verdicts = Counter(each.timing.verdict for each in results if each.timing)
    if overall.speedup is not None:
        counts = listed([f"{verdicts[name]:,} {name}" for name in get_args(Verdict) if verdicts[name]])
        yield f"The mean speedup over the baseline is {ratio(overall.speedup)}. The verdicts on speed are {counts}."


def _times(results: Sequence[Result], overall: Score) -> Iterator[str]:
    timings = [result.timing for result in results if result.timing]
    if not timings:
        return
    yield f"Timer: {results[0].environment['timer']}."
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
        change = f"{percent(share)} less time than" if share >= 0 else f"{1 - share:.2f} times as long as"
        yield (
            f'In the model "{score.name}", the calls that passed take {change} with the baseline. '
            f"They are {percent(score.call_coverage)} of its selected calls."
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
        yield f"Edge cases and the search account for {counted(edges, 'job')}.{more}"
    if generated := sum(result.generated or 0 for result in results):
        yield f"The search judged {counted(generated, 'generated call')}; --search sets how many."
    if left := [case.op for case in summary.cases if case.op not in summary.ops_with_kernel]:
        yield f"No kernel for {counted(len(left), 'case')} of {counted(len(set(left)), 'operator')}."
    if summary.resumed:
        yield f"Resumed: {counted(summary.resumed, 'result')} came from the run folder; --rerun judges them again."


def _next_commands(summary: Summary) -> Iterator[str]:
    folder = shell_command([summary.folder])
    commands = {
        f"opgauge report {folder}": "writes a page to explore in a browser",
        f"opgauge results {folder}": "lists every result",
    }
    if any(each.timing for each in summary.results):
        commands[f"opgauge scores {folder} --by model"] = "shows what each model gains"
    if summary.has_references:
        commands["opgauge new silu"] = "starts a kernel of your own"
    has_failed = any(each.failed for each in summary.results)
    yield "Next, fix the kernel and run this command again. To see more:" if has_failed else "Next:"
    yield from table_lines([(f"  {command}", f"# {purpose}") for command, purpose in commands.items()])
