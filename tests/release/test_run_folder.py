"""A run folder that the release made opens whole, gives the rows that the release printed, and can be added to."""

from pathlib import Path

import pytest

from release import surface
from release.growth import assert_same_fields_first, assert_same_rows
from release.surface import ROW_COMMANDS, command, json_rows, recorded

ROWS = recorded("rows")
pytestmark = pytest.mark.usefixtures("old_runs")


@pytest.mark.parametrize("name", ROW_COMMANDS)
def test_rows_are_those_that_the_release_printed(name):
    assert_same_rows(json_rows(*ROW_COMMANDS[name]), ROWS[name]["jsonl"])
    assert_same_rows(surface.csv_rows(*ROW_COMMANDS[name]), ROWS[name]["csv"])


@pytest.mark.parametrize(("table", "old"), recorded("sql_columns").items())
def test_an_sql_table_keeps_its_columns_and_their_types(table, old):
    new = surface.sql_columns(table)
    assert_same_fields_first(new, old)
    assert {name: new[name] for name in old} == old


def test_the_report_holds_all_that_it_held():
    assert command("report", "after").exit_code == 0
    assert set(recorded("report")) - set(surface.report_values(Path("after/report.html"))) == set()


def test_a_new_run_gives_the_same_verdicts_there_and_loses_no_old_result():
    def verdicts(rows):
        return {(row["case_id"], row["kernel"], row["edge"]): (row["status"], row["check"]) for row in rows}

    # The other model has the case that hangs.
    flags = ["--models", "small", "--device", "cpu", "--no-timing", "--no-edge", "--seed", 1]
    done = command("run", "cases", "--kernels", "kernels", *flags, "--out", "after")
    assert done.exit_code == 1, done

    current, every = json_rows("results", "after"), json_rows("results", "after", "--superseded")
    assert verdicts(current) == verdicts(ROWS["results"]["jsonl"])
    assert {row["seed"] for row in current if row["edge"] is None and row["status"] != "timeout"} == {1}
    assert_same_rows([row for row in every if row["seed"] == 0], ROWS["results superseded"]["jsonl"])
    assert_same_rows(json_rows(*ROW_COMMANDS["sql cases"]), ROWS["sql cases"]["jsonl"])
    assert [command(name, "after").exit_code for name in ("scores", "report")] == [0, 0]
