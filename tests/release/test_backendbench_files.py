"""`opgauge backendbench` prints the score lines and writes the files that its users' scripts read."""

import re

from release import surface
from release.growth import assert_same_fields_first

# These hold a time, an error or a message, so only their types can be the same from run to run.
VARYING = re.compile("speedup|_ms$|_error$|error_msg|traceback")


def steady(record, names):
    return {name: type(record[name]) if VARYING.search(name) else record[name] for name in names}


def without_figures(lines):
    return [re.sub(r"\d+\.\d\d(?!\d)", "N", line) for line in lines]


def test_the_scores_and_the_four_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new, old = surface.backendbench(), surface.recorded("backendbench")
    assert new["exit status"] == old["exit status"]
    assert without_figures(new["score lines"]) == without_figures(old["score lines"])
    assert new["score lines"][0] == old["score lines"][0]
    for file in ("full_results.json", "failed_tests.json", "operator_summary.csv"):
        for new_record, old_record in zip(new[file], old[file], strict=True):
            assert_same_fields_first(new_record, old_record)
            assert steady(new_record, old_record) == steady(old_record, old_record)
    # The indented line is the command, which is pytest's here.
    summary = [line for line in old["OVERALL_SUMMARY.md"] if not line.startswith(" ")]
    assert set(without_figures(summary)) <= set(without_figures(new["OVERALL_SUMMARY.md"]))
