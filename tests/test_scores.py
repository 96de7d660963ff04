"""Scores and comparisons, from results with chosen times and from real runs."""

import re

import pytest
from msgspec.structs import replace
from support import DATA, json_rows, make_case, opgauge, relu_trace, restore, write_kernel, write_trace

from opgauge import stats
from opgauge.records.ranking import with_ranks
from opgauge.records.result import Result, Timing
from opgauge.records.summary import Summary
from opgauge.report.comparison import compare
from opgauge.report.scores import Scorer, scorers
from opgauge.report.summary import summary_text
from opgauge.report.text import percent


def case(op, size, **calls):
    made = make_case(f"aten.{op}.default", f"((T([{size}], f32),), {{}})")
    return replace(made, count=sum(calls.values()), calls=tuple(calls.items()))


def result(case, baseline_s=None, kernel_s=None, *, status="passed", noise=0.01, **fields):
    timing = None
    if kernel_s:
        samples = {"kernel": [kernel_s * (1 - noise), kernel_s * (1 + noise)] * 4, "baseline": [baseline_s] * 8}
        value, low, high = speedup = stats.speedup(samples["baseline"], samples["kernel"])
        times = {"kernel_s": kernel_s, "baseline_s": baseline_s, "floor_s": 1, "nbytes": 8, "samples": samples}
        timing = Timing(**times, speedup=value, speedup_low=low, speedup_high=high, verdict=stats.verdict(speedup))
    usual = {"kernel": "v1", "seed": 0, "device": "cuda", "hardware": "H200", "environment": {"torch": "2.11"}}
    job = {"case_id": case.id, "op": case.op, "args": case.args, "reproduce": ""}
    return Result(status=status, timing=timing, **job, **usual | fields)


A, B, C, BARE = case("relu", 1, net=10, lm=1), case("relu", 2, net=1), case("abs", 1, lm=3), case("neg", 1, net=9)


def test_results_from_different_hardware_are_scored_apart():
    results = [result(A, 4, 2), result(B, 8, 1, hardware="H100"), result(C, status="wrong", hardware="H100")]
    scores = [scorer.overall() for scorer in scorers(results, [A, B, C, BARE])]
    assert [(each.hardware, each.speedup, each.pass_rate, each.cases) for each in scores] == [
        ("H100", pytest.approx(8), 0.5, 3),
        ("H200", pytest.approx(2), 1, 2),
    ]


def test_a_failure_is_in_no_mean_and_lowers_everything_beside_it():
    scorer = Scorer([result(A, 4, 2), result(B, 8, 1), result(C, status="wrong")], [A, B, C, BARE])
    score = scorer.overall()
    assert score.speedup == pytest.approx(4)
    assert score.speedup_low < 4 < score.speedup_high
    assert (score.pass_rate, score.perf_at_p, score.coverage) == (2 / 3, 2 / 3, 2 / 4)
    assert (score.baseline_s, score.saved_s) == (11 * 4 + 8, 11 * 2 + 7)
    failed, _ = scorer.by_operator()
    assert (failed.speedup, failed.saved_s, failed.perf_at_p, failed.coverage) == (None, None, 0, 0)


def test_each_model_is_weighted_by_its_own_calls():
    lm, net = Scorer([result(A, 4, 2), result(B, 8, 16), result(C, status="declined")], [A, B, C, BARE]).by_model()
    assert (lm.name, lm.saved_share, lm.call_coverage) == ("lm", 0.5, 1 / 4)
    assert (net.saved_s, net.baseline_s, net.call_coverage) == (20 - 8, 48, 11 / 20)


@pytest.mark.parametrize(("p", "share"), [(0, 1), (1, 0.5), (1.9, 0.5), (2, 0)])
def test_perf_at_p_needs_the_whole_interval_above_p(p, share):
    assert Scorer([result(A, 4, 2), result(B, 1.001, 1)], [A, B], p).overall().perf_at_p == share


def test_time_saved_counts_one_kernel_for_an_operator_and_prefers_a_right_one():
    fast_but_wrong = [result(A, 4, 1, kernel="a"), result(A, status="wrong", kernel="a", edge="zeros")]
    results = [*fast_but_wrong, result(A, 4, 2, kernel="b"), result(A, 4, 3, kernel="c")]
    assert Scorer(results, [A]).overall().saved_share == 0.5


def test_a_variant_that_takes_few_cases_does_not_stand_for_its_package():
    results = [result(A, 4, 3, kernel="a"), result(B, 4, 3, kernel="a"), result(A, 4, 1, kernel="a#narrow")]
    assert Scorer(results, [A, B]).overall().coverage == 1
    assert Scorer(results[2:], [A, B]).overall().coverage == 0.5


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [*map(percent, (1, 0.99999, 0.5, 0.00001, 0, -0.00001))] == ["100%", ">99.9%", "50%", "<0.1%", "0%", "0%"]


OTHER_CARD, OTHER_TORCH = {"hardware": "H100"}, {"environment": {"torch": "2.13"}}


@pytest.mark.parametrize(
    ("after", "change"),
    [
        (result(A, 4, 2.5), ("regression", "time")),
        (result(A, 4, 1, kernel="v2"), ("gain", "time")),
        (result(A, 4, 2.1), None),
        (result(A, 4, 2.5, noise=0.3), None),
        # The whole machine was slower, or only the baseline was.
        (result(A, 8, 4), None),
        (result(A, 8, 2), None),
        (result(A, 8, 4, **OTHER_TORCH), ("regression", "time")),
        (result(A, 8, 4, **OTHER_CARD), None),
        (result(A, 2, 1.5, **OTHER_CARD), ("regression", "speedup")),
        (result(A, status="crashed"), ("regression", "status")),
        (result(A, status="declined"), ("regression", "status")),
        (result(A, status="skipped"), None),
        (result(A), None),
    ],
)
def test_only_real_changes_are_listed(after, change):
    found = compare([result(A, 4, 2)], [after], None)
    assert [(each.change, each.by) for each in found.changes] == ([change] if change else [])


def test_several_kernels_are_paired_by_name():
    before = [result(A, 4, 2, kernel="a"), result(A, 4, 1, kernel="b"), result(B, status="wrong")]
    after = [result(A, 4, 1, kernel="b"), result(A, 4, 9, kernel="c"), result(B)]
    found = compare(before, after, None)
    assert [(each.change, each.case_id) for each in found.changes] == [("gain", B.id)]
    assert (found.shared, found.only_before, found.only_after) == (2, [before[0]], [after[1]])


@pytest.mark.parametrize(
    ("kernels_after", "gone"),
    [
        ({A.id: set()}, ["a", "b"]),
        ({A.id: {"b"}}, ["a"]),
        ({A.id: {"b", "c"}}, []),
        ({A.id: {"a", "b"}}, []),
        # The second run did not ask for the case, or asked for one that no kernel had passed.
        ({}, []),
        ({B.id: set()}, []),
    ],
)
def test_a_kernel_that_is_gone_with_none_in_its_place_is_a_regression(kernels_after, gone):
    passes = [result(A, kernel="a"), result(A, kernel="a", edge="zeros"), result(A, kernel="b")]
    before = [*passes, result(B, kernel="a", status="wrong")]
    found = compare(before, [result(C)], None, kernels_after)
    assert [(each.change, each.kernel_before, each.status_after) for each in found.changes] == [
        ("regression", name, "no kernel") for name in gone
    ]
    assert compare(before, [result(C, device="cpu")], None, kernels_after).changes == []


def test_compare_tells_a_deleted_kernel_from_another_selection(tmp_path):
    sources = [relu_trace(tmp_path, 2), write_trace(tmp_path / "abs.txt", C.op, C.args)]
    relu = write_kernel(tmp_path / "kernels", "return x.clamp_min(0)")
    write_kernel(tmp_path / "kernels", "return x.maximum(-x)", folder="abs")

    def run(name, *more):
        options = ["--kernels", tmp_path / "kernels", "--device", "cpu", "--no-edge", "--no-timing", *more]
        assert opgauge("run", *sources, *options, "--out", tmp_path / name).returncode == 0
        return tmp_path / name

    whole, selected = run("whole"), run("selected", "--ops", "abs")
    relu.unlink()
    deleted = opgauge("compare", whole, run("deleted"))
    assert (deleted.returncode, deleted.stdout.count("no kernel")) == (1, 2)
    assert "2 regressions from a kernel that is gone" in deleted.stderr
    assert opgauge("compare", whole, selected).returncode == 0


def test_jobs_that_were_not_judged_never_read_as_a_full_pass_rate():
    def text(*results):
        summary = Summary(results=list(results), cases=[A, B, C], ops_with_kernel=set(), folder="", resumed=0, moot=0)
        return summary_text(summary)

    mixed = text(result(A), result(B, status="delegated"), result(C, status="declined"))
    assert "Of 3 jobs on H200, 1 passed and 2 were not judged (1 delegated, 1 declined)." in mixed
    assert "A kernel passed 1 of the 3 selected cases." in mixed
    assert re.search(r"^all +1 +0 +2 +33.3%", mixed, re.MULTILINE)
    assert "100%" not in mixed
    failing = text(result(A), result(B, status="wrong"))
    assert "Of 2 jobs on H200, 1 passed and 1 failed (1 wrong).\nA kernel passed 1 of the 3 selected cases." in failing


def test_the_commands_on_real_runs(tmp_path):
    trace = relu_trace(tmp_path, 2)
    for name, pause in (("quick", ""), ("slow", "time.sleep(0.003)")):
        write_kernel(tmp_path / name, f"{pause}\nreturn x.clamp_min(0)")
        options = ["--kernels", tmp_path / name, "--device", "cpu", "--no-edge", "--out", tmp_path / f"{name}-run"]
        done = opgauge("run", trace, *options, env={"OMP_NUM_THREADS": "2" if pause else "1"})
    assert 'In the model "model", the calls that passed take' in done.stdout
    quick, slow = tmp_path / "quick-run", tmp_path / "slow-run"

    worse, better, same = (opgauge("compare", *runs) for runs in ((quick, slow), (slow, quick), (slow, slow)))
    assert (worse.returncode, better.returncode, same.returncode) == (1, 0, 0)
    assert (worse.stdout.count("regression"), better.stdout.count("gain"), same.stdout) == (2, 2, "")
    assert "the environments differ in threads: 1, then 2" in worse.stderr
    assert "Warning" not in same.stderr

    model, overall = json_rows("scores", slow, "--by", "model")
    assert (model["name"], model["perf_at_p"], overall["coverage"]) == ("model", 0, 1)
    assert model["saved_s"] < 0
    for row in json_rows("results", slow, "--samples"):
        assert row["speedup_low"] <= row["speedup"] <= row["speedup_high"] < 1
        assert len(row["samples"]["kernel"]) >= 8
        assert row["environment"]["timer"] == "wall clock, warm cache"


def test_a_run_of_the_first_judge_is_scored_and_compared(tmp_path):
    restore((DATA / "run_format_1.sql").read_text(), tmp_path)
    assert json_rows("scores", tmp_path)[-1]["speedup"] == pytest.approx(1.142365)
    assert opgauge("compare", tmp_path, tmp_path).returncode == 0


def test_runs_with_nothing_in_common_are_an_error(tmp_path):
    (tmp_path / "results.db").touch()
    for arguments, words in (
        (["compare", tmp_path, tmp_path], "no job in common"),
        (["scores", tmp_path], "no results"),
    ):
        done = opgauge(*arguments)
        assert (done.returncode, words in done.stderr) == (2, True)


def test_a_kernel_whose_backward_pass_fails_has_no_rank_in_the_forward_one():
    forward = replace(A, op="swiglu")
    backward = replace(B, op="swiglu.backward")
    results = [result(forward, 4, 1, kernel="quick"), result(forward, 4, 2, kernel="right")]
    assert [each.rank for each in with_ranks(results)] == [1, 2]
    results.append(result(backward, status="wrong", kernel="quick"))
    assert [each.rank for each in with_ranks(results)] == [None, 1, None]
