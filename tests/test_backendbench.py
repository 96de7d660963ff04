"""`opgauge backendbench` keeps BackendBench's contract."""

import csv
import json
import math
import re

import pyarrow
import pyarrow.parquet
import pytest
from msgspec.structs import replace
from scripted_server import relu_reply, serving
from support import opgauge, write_kernel
from test_scores import A, B, C, result

from opgauge.backendbench.files import write_files
from opgauge.backendbench.scores import by_operator, score_lines
from opgauge.backendbench.suites import OFFICIAL_COLUMN, suite_cases

SCORE = re.compile(r"^(correctness score|performance score|perf@p score).*: (\d+\.\d\d)$", re.MULTILINE)
JOB = {"op_name", "args", "error_msg", "test_type"}
FIELDS = {
    "correctness": JOB | {"is_correct", "error_type", "traceback", "max_abs_error", "max_rel_error"},
    "performance": JOB | {"speedup", "benchmark_time_ms", "reference_time_ms", "successfully_ran"},
}
COLUMNS = """
    operator total_tests correctness_tests performance_tests passed_correctness_tests passed_performance_tests
    failed_correctness_tests failed_performance_tests correctness_rate avg_speedup geomean_speedup max_absolute_error
    max_relative_error
"""


def backendbench(folder, *flags, env=None):
    done = opgauge("backendbench", *flags, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return [float(value) for _, value in SCORE.findall(done.stdout)], done


def test_a_directory_gets_backendbenchs_scores_and_files(tmp_path):
    rows = [
        {"op_name": f"aten.{op}", "args": f"((T([{size}], f32),{other}), {{}})", "is_overhead_dominated_op": size < 99}
        for op, other in (("relu.default", ""), ("add.Tensor", " 2"), ("neg.default", ""), ("abs.default", ""))
        for size in (5, 6, 99)
    ]
    rows = [row | {OFFICIAL_COLUMN: True} for row in rows]
    rows.append(rows[0] | {"args": "((T([7], f32),), {})", OFFICIAL_COLUMN: False})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "cases.parquet")
    kernels = tmp_path / "generated_kernels"
    write_kernel(kernels, "return x.clamp_min(0)")
    write_kernel(kernels, "return x", name="v2")
    # The older layout, where a folder stands for every overload.
    write_kernel(kernels, "return x - -other - (len(x) == 6) / -4", folder="add", parameters="x, other")
    write_kernel(kernels, "return x.neg()", folder="neg")
    scores, _ = backendbench(
        tmp_path,
        *("--suite", "torchbench", "--backend", "directory", "--alternative-torchbench-data-path", "cases.parquet"),
        *("--check-overhead-dominated-ops", "--topn-inputs", 9, "--no-daemon", "--log-level", "warning", "--p", 0.001),
        "--official-cases",
    )
    records = json.loads((kernels / "full_results.json").read_text())
    assert len(records) == 12 and all(set(each) == FIELDS[each["test_type"]] for each in records)
    speedups = [each["speedup"] or 1 for each in records if each["test_type"] == "performance"]
    assert scores == [0.33, pytest.approx(math.prod(speedups) ** (1 / 6), abs=0.0051), 0.33]
    failed = [each for each in json.loads((kernels / "failed_tests.json").read_text()) if "error_type" in each]
    assert [(each["op_name"], each["error_type"]) for each in failed] == [
        ("add.Tensor", "values"),
        *[("neg.default", "delegated")] * 2,
    ]
    assert failed[0]["max_abs_error"] == pytest.approx(0.25, abs=1e-5)
    table = list(csv.DictReader((kernels / "operator_summary.csv").read_text().splitlines()))
    assert list(table[0]) == COLUMNS.split()
    assert [(row["operator"], float(row["correctness_rate"])) for row in table] == [
        ("add.Tensor", 0.5),
        ("neg.default", 0),
        ("relu.default", 1),
    ]
    summary = (kernels / "OVERALL_SUMMARY.md").read_text()
    assert "opgauge backendbench --suite torchbench" in summary and "| `add.Tensor` | 50.0% |" in summary


def test_the_table_leaves_failures_out_and_the_scores_count_them_as_1(tmp_path):
    operators = by_operator([result(A, 4, 1), result(B, status="wrong"), result(C, status="wrong")])
    write_files(tmp_path, operators, is_timed=True, command="", scores=[])
    table = csv.DictReader((tmp_path / "operator_summary.csv").read_text().splitlines())
    means = [float(row[name]) for row in table for name in ("avg_speedup", "geomean_speedup")]
    assert means == pytest.approx([0, 0, 4, 4], rel=0.01)
    assert "| `relu.default` | 50.0% | 2.00x |" in (tmp_path / "OVERALL_SUMMARY.md").read_text()
    assert score_lines(operators, 1)[1].endswith(": 1.41")


def test_an_unclear_speedup_gains_nothing():
    noisy = result(A, 9, 1)
    noisy = replace(noisy, timing=replace(noisy.timing, speedup_low=0.8, verdict="unclear"))
    assert [line[-4:] for line in score_lines(by_operator([noisy]), 1)] == ["1.00", "1.00", "0.00"]


def test_for_opinfo_a_whole_name_chooses_one_operator():
    def chosen(ops):
        return {case.op for case in suite_cases("opinfo", None, [], ops)}

    assert chosen("cos.default, sin.default") == {"aten.cos.default", "aten.sin.default"}
    assert chosen("cos.") >= {"aten.cos.default", "aten.acos.default"}


@pytest.mark.thorough
def test_the_official_cases_are_backendbenchs_136_operators(data):
    cases = suite_cases("torchbench", str(data / "hub"), [OFFICIAL_COLUMN], "")
    assert (len(cases), len({case.op for case in cases})) == (15_568, 136)


def test_with_no_flags_it_runs_the_smoke_suite_and_may_write_nothing(tmp_path):
    scores, _ = backendbench(tmp_path, "--disable-output-logs")
    assert (len(scores), scores[0], list(tmp_path.iterdir())) == (3, 1, [])


def test_facto_is_the_derived_edge_cases_and_says_so(tmp_path):
    write_kernel(tmp_path / "k", "return torch.where(x > 0, x, 0)")
    flags = ["--backend", "directory", "--ops-directory", "k", "--ops", "aten.relu.", "--log-dir", "logs"]
    assert backendbench(tmp_path, "--suite", "opinfo", *flags)[0] == [1, 1, 0]
    scores, done = backendbench(tmp_path, "--suite", "facto", *flags)
    assert (scores, "derived edge cases" in done.stderr) == ([0, 1, 0], True)
    (failed,) = json.loads((tmp_path / "logs/failed_tests.json").read_text())
    assert failed["error_msg"].startswith("edge case non_finite")


@pytest.mark.thorough
def test_the_llm_backend_generates_and_then_scores(tmp_path):
    flags = [
        "--backend",
        "llm",
        "--dsl",
        "pytorch",
        "--llm-model",
        "claude-test",
        "--disable-output-logs",
        "--llm-attempts",
    ]
    with serving([relu_reply("return x.abs()"), relu_reply("return x.clamp_min(0)")]) as (env, requests):
        assert [backendbench(tmp_path, *flags, attempts, env=env)[0][0] for attempts in (1, 2)] == [0, 1]
    assert [request["model"] for request in requests] == ["claude-test"] * 2
