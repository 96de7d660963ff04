"""The commands `results`, `scores` and `compare` print what run folders hold."""

import sys
from pathlib import Path

import click

from opgauge.cli.ending import EXIT_FAILED
from opgauge.cli.options import format_option, non_negative
from opgauge.records.errors import OpgaugeError
from opgauge.report.comparison import CPU_THRESHOLD, USUAL_THRESHOLD, Comparison, compare
from opgauge.report.listings import TABLE_STYLES, write_changes, write_results, write_scores
from opgauge.report.scores import GROUPINGS, scorers
from opgauge.report.summary import comparison_notes
from opgauge.report.text import escape_controls
from opgauge.store import count_unfinished, read_cases, read_kernel_names, read_results


@click.command("results")
@click.argument("run", type=click.Path(path_type=Path))
@format_option
@click.option("--superseded", is_flag=True, help="Include results from earlier kernel versions and settings.")
@click.option("--samples", is_flag=True, help="Add the raw times, in jsonl or csv.")
def results_command(run: Path, format: str, superseded: bool, samples: bool) -> None:
    """Print a run's results, even while it goes on."""
    if samples and format in TABLE_STYLES:
        raise click.UsageError("--samples needs --format jsonl or csv")
    write_results(read_results(run, superseded=superseded, samples=samples), format, sys.stdout, samples=samples)


@click.command("scores")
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
    if len(timers := sorted({each.timer for each in results if each.timing})) > 1:
        click.echo(escape_controls(f"Warning: these scores mix timers: {'; '.join(timers)}."), err=True)
    if unfinished := count_unfinished(run):
        click.echo(f"Warning: the run is unfinished, and these scores lack {unfinished:,} of its jobs.", err=True)


@click.command("compare")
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

    A kernel that passed a case and is now gone, with none in its place, is a regression too.
    Exits with 1 if there is a regression, and with 2 if the runs have no job in common.
    """
    comparison = compared_runs(before, after, threshold)
    write_changes(comparison.changes, format, sys.stdout)
    click.echo(escape_controls("\n".join(comparison_notes(comparison))), err=True)
    if any(change.change == "regression" for change in comparison.changes):
        sys.exit(EXIT_FAILED)


def compared_runs(before: Path, after: Path, threshold: float | None = None) -> Comparison:
    comparison = compare(read_results(before), read_results(after), threshold, read_kernel_names(after))
    if not comparison.shared and not comparison.changes:
        raise OpgaugeError(f"{before} and {after} have no job in common")
    return comparison
