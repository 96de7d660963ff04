"""The commands `sql` and `report` explore cases and results together, by query or in a browser."""

import sys
from pathlib import Path

import click

from opgauge.cli.options import format_option
from opgauge.cli.results import compared_runs
from opgauge.definitions.sources import read_sources
from opgauge.records.case import Case, merged_cases
from opgauge.records.errors import OpgaugeError
from opgauge.records.result import Result
from opgauge.records.text import valid_text
from opgauge.report.listings import write_rows
from opgauge.report.text import escape_controls
from opgauge.store import count_unfinished, is_run, read_cases, read_kernel_names, read_results

_synthetic_option = click.option("--synthetic", is_flag=True, help="Include the data set's synthetic rows.")


def _read(sources: tuple[str, ...], synthetic: bool) -> tuple[list[Case], dict[str, list[Result]]]:
    """The distinct cases of run folders and sources together, and each run's results."""
    # A folder that is named twice, however it is spelled, counts once.
    folders = {Path(source).resolve(): source for source in sources if is_run(Path(source))}
    runs = {source: read_results(Path(source), samples=False) for source in folders.values()}
    files = [source for source in sources if not is_run(Path(source))]
    cases = [*(case for run in runs for case in read_cases(Path(run))), *read_sources(files, synthetic=synthetic)]
    return merged_cases(cases), runs


@click.command("sql")
@click.argument("query")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE_OR_RUN...")
@format_option
@_synthetic_option
def sql_command(query: str, sources: tuple[str, ...], format: str, synthetic: bool) -> None:
    """Run DuckDB SQL over the tables `cases` and `results`."""
    from opgauge.report import sql

    write_rows(*sql.query(query, *_read(sources, synthetic)), format, sys.stdout)


@click.command("report")
@click.argument("sources", nargs=-1, required=True, metavar="RUN|SOURCE...")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="[default: report.html, in RUN or here]")
@click.option("--before", type=click.Path(path_type=Path), metavar="RUN", help="Show what changed since this run.")
@_synthetic_option
def report_command(sources: tuple[str, ...], out: Path | None, before: Path | None, synthetic: bool) -> None:
    """Write one HTML file about a run, or about cases alone."""
    from opgauge.report.page import Changes, Contents, write_page

    cases, runs = _read(sources, synthetic)
    if len(runs) > 1:
        raise OpgaugeError("a report is about one run; to see what changed, give the earlier one as --before")
    run = Path(next(iter(runs))) if runs else None
    out = out or (run or Path()) / "report.html"
    if out.suffix.lower() not in (".html", ".htm") and out.exists():
        raise OpgaugeError(f"{out}: it exists and is not an HTML file; choose another --out")
    if before and not run:
        raise OpgaugeError("--before needs a run folder to compare with, and these sources are only cases")
    kernels = read_kernel_names(run) if run else {}
    contents = Contents(
        title=", ".join(map(_name, sources)),
        cases=cases,
        results=next(iter(runs.values()), []),
        ops_with_kernel={case.op for case in cases if kernels.get(case.id)},
        unfinished_jobs=count_unfinished(run) if run else 0,
        changes=Changes(_name(before), compared_runs(before, run)) if before and run else None,
    )
    write_page(out, contents)
    click.echo(escape_controls(str(out)))


def _name(source: str | Path) -> str:
    return valid_text(Path(source).resolve().name)
