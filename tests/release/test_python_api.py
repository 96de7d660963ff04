"""A Python program that was written against the release makes the same calls, and reads the same attributes."""

from pathlib import Path

import pytest
import torch

import opgauge
from opgauge import wgsl
from release import surface
from release.growth import assert_same_rows

PYTHON = surface.recorded("python")
NEG = "aten.neg.default"


@pytest.mark.parametrize("module", [opgauge, wgsl], ids=lambda module: module.__name__)
def test_every_public_name_remains(module):
    assert set(PYTHON["names"][module.__name__]) <= {name for name in module.__all__ if hasattr(module, name)}


@pytest.mark.parametrize(("name", "old"), PYTHON["signatures"].items(), ids=PYTHON["signatures"])
def test_a_signature_only_gains_optional_parameters(name, old):
    def by_position(parameters):
        return [each for each in parameters if each["kind"] != "KEYWORD_ONLY"]

    new = surface.as_json(surface.signature(name))
    assert by_position(new)[: len(by_position(old))] == by_position(old)
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and "default" not in each and "VAR_" not in each["kind"]] == []


def test_cases_and_results_keep_their_attributes(old_runs):
    cases, results = opgauge.load_cases(Path("cases")), opgauge.load_results("after")
    assert isinstance(cases[0], opgauge.Case) and isinstance(results[0], opgauge.Result)
    assert_same_rows([surface.attributes(case, surface.CASE_ATTRIBUTES) for case in cases], PYTHON["cases"])
    assert_same_rows([surface.result_attributes(result) for result in results], PYTHON["results"])
    assert len(opgauge.load_results("after", superseded=True)) == len(results) + 3


def test_bad_input_raises_the_packages_error(project):
    with pytest.raises(opgauge.OpgaugeError, match="absent"):
        opgauge.load_cases("absent.txt")


def test_run_returns_what_it_stores(project):
    cases = opgauge.load_cases("cases", ops=["pow", "neg"], max_bytes=10**6)
    results = opgauge.run(cases, kernels=Path("kernels"), device="cpu", out="mine", seed=3, edge=False)
    assert opgauge.load_results("mine") == results
    assert {(each.op, each.status, each.seed, "strides" in each.warnings) for each in results} == {
        ("aten.pow.Tensor_Scalar", "passed", 3, False),
        (NEG, "passed", 3, True),
    }
    assert all(each.timing.speedup > 0 and each.timing.samples["kernel"] for each in results)


def test_a_warm_judge_takes_source_text(project, warm_judge):
    cases = opgauge.load_cases("cases", ops="neg")
    right = warm_judge.submit("def neg_kernel_impl(x): return x * -1", cases, timing=False)
    wrong = warm_judge.submit("def neg_kernel_impl(x): return x + 1", cases, edge=False, fail_fast=True)
    assert isinstance(right, opgauge.Submission) and warm_judge.device == "cpu"
    assert (right.passed(), wrong.passed()) == (True, False)
    assert [result.edge for result in right.results()][:2] == [None, "transposed"]
    assert [(result.status, result.check, result.failed) for result in wrong] == [("wrong", "values", True)]
    assert "wrong" in wrong.feedback(max_characters=500)


def test_kernels_stay_enabled_until_disable(project):
    session = opgauge.enable("kernels", device="cpu", ops="relu")
    try:
        # The project's relu adds 1 to a vector of two, and declines one of six.
        during, declined = torch.zeros(2).relu(), torch.zeros(6).relu()
    finally:
        opgauge.disable()
    assert (during.tolist(), declined.tolist(), torch.zeros(2).relu().tolist()) == ([1, 1], [0] * 6, [0, 0])
    assert [(op, kernel, bool(reason), calls) for op, kernel, reason, calls in session.routes] == [
        ("aten.relu.default", "relu_implementation_v1", False, 1),
        ("aten.relu.default", "aten", True, 1),
    ]


def test_trace_records_cases_that_can_be_saved_and_loaded(project):
    x = torch.ones(6, 8).t()
    with opgauge.trace("net") as recording:
        x.neg().neg()
    recording.save("net.jsonl")
    for cases in (recording.cases, opgauge.load_cases("net.jsonl")):
        assert [(case.id, case.op, case.count, case.models) for case in cases] == [
            ("e14b587725fa1763", NEG, 2, ["net"])
        ]
    assert not recording.left_out


def test_a_wgsl_buffer_keeps_its_attributes():
    buffer = wgsl.Buffer((2, 3), "float16")
    assert (buffer.shape, buffer.dtype, buffer.size, buffer.nbytes) == ((2, 3), "float16", 6, 12)
