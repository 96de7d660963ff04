"""The commands, and how they end."""

import io
import logging
import sys
from pathlib import Path
from typing import Any

import click

from opgauge.cases.writing import write_case_file
from opgauge.cli.authoring import generate_command, new_command
from opgauge.cli.backendbench import backendbench_command
from opgauge.cli.explore import report_command, sql_command, trace_command
from opgauge.cli.options import EXIT_FAILED, format_option, non_negative, tell, with_cases, with_worker_options
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.report.census import census
from opgauge.report.comparison import CPU_THRESHOLD, USUAL_THRESHOLD, compare
from opgauge.report.rows import write_answer, write_cases, write_changes, write_results, write_scores
from opgauge.report.scores import GROUPINGS, scorers
from opgauge.report.summary import comparison_notes, summary_text
from opgauge.report.text import inert
from opgauge.runs.execute import DEFAULT_OUT, Options, execute
from opgauge.runs.jobs import Scope
from opgauge.store import read_cases, read_results
from opgauge.workers.device import WorkerOptions

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OpgaugeError as error:
            tell(str(error))
            sys.exit(EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            resumes = " The same command resumes the run." if ctx.invoked_subcommand in ("run", "generate") else ""
            tell(f"interrupted.{resumes}")
            sys.exit(EXIT_INTERRUPTED)


class _InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"opgauge: {inert(record.getMessage())}"


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="opgauge")
def main() -> None:
    """Is an operator kernel right, and is it faster, on the shapes that real models use?"""
    # JSON Lines is UTF-8 whatever the locale, and a file's name need not be valid text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter())
    logging.basicConfig(handlers=[handler])


for _command in (trace_command, sql_command, report_command, new_command, generate_command, backendbench_command):
    main.add_command(_command)


@main.command("run")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...", callback=lambda _, __, given: given or ("starter",))
@click.option(
    "--kernels", default="library", metavar="DIR|FILE|library|aten|compile|flag_gems|onnxruntime", help="What to judge."
)
@with_worker_options
@click.option("--out", default=DEFAULT_OUT, metavar="RUN", help="The run folder; one that exists is resumed.")
@click.option("--no-timing", is_flag=True, help="Check only.")
@click.option("--no-edge", is_flag=True, help="Recorded cases only, without derived edge cases.")
@click.option("--edge", metavar="NAME", help="Only this edge case of each operator.")
@click.option("--other-dtypes", is_flag=True, help="Add edge cases in float16, bfloat16 and float32.")
@click.option("--huge", is_flag=True, help="Add edge cases that address past 2^31 elements.")
@click.option("--rerun", is_flag=True, help="Judge again what the run folder already holds.")
@with_cases
def run_command(
    cases: list[Case],
    worker_options: WorkerOptions,
    seed: int,
    no_timing: bool,
    no_edge: bool,
    edge: str | None,
    other_dtypes: bool,
    huge: bool,
    **options: Any,
) -> None:
    """Judge kernels on cases.

    A SOURCE is a case file, a folder of them, or a bundled suite: `starter`, the default,
    `modern`, `opinfo` or `onnx`.
    Exits with 0 if nothing failed, 1 if a kernel failed, and 2 for bad input or nothing judged.
    """
    if edge and no_edge:
        raise click.UsageError("--edge and --no-edge contradict each other")
    # rich is slow to import, and listing cases does without it.
    from opgauge.report.progress import progress_bar

    scope = Scope(seed=seed, timing=not no_timing, edge=edge or not no_edge, other_dtypes=other_dtypes, huge=huge)
    with progress_bar() as progress:
        summary = execute(cases, Options(scope=scope, worker_options=worker_options, **options), progress)
    click.echo(summary_text(summary))
    if any(result.failed for result in summary.results):
        sys.exit(EXIT_FAILED)
    if not any(result.status == "passed" for result in summary.results):
        raise OpgaugeError("nothing was judged: every job was delegated, declined or skipped")


@main.command("cases")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@format_option
@click.option("--by", type=click.Choice(GROUPINGS, case_sensitive=False), help="Add the cases up.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="Write them in the format of its suffix.")
@with_cases
def cases_command(cases: list[Case], seed: int, format: str, by: str | None, out: Path | None) -> None:
    """List the distinct cases of case files, folders of them, or bundled suites such as `starter` and `modern`."""
    if by and out:
        raise click.UsageError("--out writes cases, and --by a summary: give one")
    if out:
        write_case_file(cases, out)
    elif by:
        rows = census(cases, by)
        write_answer(list(rows[0]) if rows else [by], [list(row.values()) for row in rows], format, sys.stdout)
    else:
        write_cases(cases, format, sys.stdout)
    if not cases:
        tell("no case is left after the filters")


@main.command("results")
@click.argument("run", type=click.Path(path_type=Path))
@format_option
@click.option("--superseded", is_flag=True, help="Include results from earlier kernel versions and settings.")
@click.option("--samples", is_flag=True, help="Add the raw times, in jsonl or csv.")
def results_command(run: Path, format: str, superseded: bool, samples: bool) -> None:
    """Print a run's results, even while it goes on."""
    if samples and format == "table":
        raise click.UsageError("--samples needs --format jsonl or csv")
    write_results(read_results(run, superseded=superseded, samples=samples), format, sys.stdout, samples=samples)


@main.command("scores")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--by", type=click.Choice(GROUPINGS, case_sensitive=False), default="operator")
@click.option("--p", type=float, default=1.0, callback=non_negative, help="The speedup that perf@p asks for.")
@format_option
def scores_command(run: Path, by: str, p: float, format: str) -> None:
    """Score a run by operator or by model, and overall."""
    results = read_results(run, samples=False)
    if not results:
        raise OpgaugeError(f"{run}: the run has no results to score")
    scores = [
        score
        for scorer in scorers(results, read_cases(run), p)
        for score in (*(scorer.by_model() if by == "model" else scorer.by_operator()), scorer.overall())
    ]
    write_scores(scores, by, p, format, sys.stdout)


@main.command("compare")
@click.argument("before", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path))
@click.option(
    "--threshold",
    type=float,
    callback=non_negative,
    metavar="PERCENT",
    help=f"Smaller changes of time are not listed. [default: {USUAL_THRESHOLD:g}, or {CPU_THRESHOLD:g} on a CPU]",
)
@format_option
def compare_command(before: Path, after: Path, threshold: float | None, format: str) -> None:
    """List the real regressions and gains from one run to another.

    Exits with 1 if there is a regression, and with 2 if the runs have no job in common.
    """
    comparison = compare(read_results(before), read_results(after), threshold)
    if not comparison.shared:
        raise OpgaugeError(f"{before} and {after} have no job in common")
    write_changes(comparison.changes, format, sys.stdout)
    click.echo(inert("\n".join(comparison_notes(comparison))), err=True)
    if any(change.change == "regression" for change in comparison.changes):
        sys.exit(EXIT_FAILED)
