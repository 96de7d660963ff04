"""`opgauge cases` lists cases, adds them up, or converts them to another format."""

import sys
from pathlib import Path

import click

from opgauge.cases.writing import write_case_file
from opgauge.cli.options import format_option, with_cases
from opgauge.cli.streams import tell
from opgauge.records.case import Case
from opgauge.report.listings import write_cases, write_rows
from opgauge.report.scores import GROUPINGS
from opgauge.report.totals import case_totals


@click.command("cases")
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
        rows = case_totals(cases, by)
        write_rows(list(rows[0]) if rows else [by], [list(row.values()) for row in rows], format, sys.stdout)
    else:
        write_cases(cases, format, sys.stdout)
    if not cases:
        tell("no case is left after the filters")
