"""ONNX operators: their cases, their oracle, and ONNX Runtime as a peer."""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from support import json_rows, judge, judge_case, make_case, opgauge, runtime

from opgauge import OpgaugeError, load_cases
from opgauge.cases.merging.rows import CaseCollector
from opgauge.cases.readers import onnx_suite
from opgauge.cases.readers.onnx_suite import NotACase, node_test_row, node_tests
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.reference.fairness import largest_output
from opgauge.judge.reference.golden import check_golden_outputs
from opgauge.judge.reference.reference import Effects, make_reference
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.errors import Unjudgeable
from opgauge.records.kernel import Kernel

ONNXRUNTIME = Kernel(name="onnxruntime")
# It counts what `ceil_mode` adds past the padding as padding, which ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def inputs_of(op, args):
    operator = find_operator(f"ai.onnx.{op.removeprefix('ai.onnx.')}", parse_arguments(args), "webgpu")
    return operator, Inputs(operator, 0, torch.device("cpu"))


@pytest.mark.thorough
def test_the_oracle_agrees_with_onnxs_own_tests(monkeypatch):
    """With every input spelled out, however large. An operator counts only if all its cases agree."""
    monkeypatch.setattr(onnx_suite, "MAX_SPELLED_OUT", 10**6)
    monkeypatch.setattr("opgauge.records.argument_text.MAX_CHARACTERS", 10**7)
    verdicts = defaultdict(set)
    for test in node_tests():
        op = test.model.graph.node[0].op_type
        try:
            row = node_test_row(test)
            assert row.metadata.expected
            check_golden_outputs(make_reference(*inputs_of(row.op, row.args)), row.metadata.expected)
            verdicts[op].add("agrees")
        except NotACase:
            verdicts[op].add("cannot be a case")
        except Unjudgeable as reason:
            assert "random numbers" in str(reason) or test.name == DISPUTED, f"{test.name}: {reason}"
            verdicts[op].add("not judged")
    rest = {op for op, found in verdicts.items() if "agrees" not in found}
    assert len(verdicts) - len(rest) >= 170
    listed = (Path(__file__).parents[1] / "docs" / "reference" / "cases.md").read_text()
    assert [op for op in sorted(rest) if not re.search(rf"\b{op}\b", listed)] == []


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("Erf", "((T([50], f32),), {})"),
        ("Gelu", "((T([50], f32),), {})"),
        ("GeGLU", "((T([50], f32), T([50], f32)), {})"),
        ("Conv", "((T([1, 2, 6, 6], f32), T([3, 2, 3, 3], f32)), {'auto_pad': 'SAME_UPPER'})"),
        ("LayerNormalization", "((T([4, 9], f32), T([9], f32)), {'_outputs': 3})"),
        ("RMSNormalization", "((T([4, 9], f16), T([9], f16)), {})"),
        ("GroupNormalization", "((T([2, 4, 5], f32), T([4], f32), T([4], f32)), {'num_groups': 2})"),
        ("GridSample", "((T([1, 1, 5, 5], f32), T([1, 3, 3, 2], f32, scale=0.4)), {})"),
        ("Attention", "((T([1, 2, 3, 4], f32), T([1, 2, 5, 4], f32), T([1, 2, 5, 4], f32)), {'softmax_precision': 1})"),
        ("CausalConvWithState", "((T([1, 2, 6], f32), T([2, 1, 3], f32)), {'activation': 'silu'})"),
    ],
)
def test_the_oracle_is_accurate_to_float64(op, args):
    """A step rounded to float32 would swallow so small a change, or turn it into a jump."""
    if not onnx.defs.has(op):
        pytest.skip(f"this onnx has no {op}")
    operator, inputs = inputs_of(op, args)

    def answer(step):
        call = inputs.wide_copy()
        for storage in call.storages:
            storage += step * torch.arange(len(storage)).remainder(7).double()
        return Effects.of(call, call.run(operator.oracle)).outputs[0]

    base = answer(0)
    assert torch.allclose((answer(1e-11) - base) * 1000, answer(1e-8) - base, rtol=0.01, atol=1e-10)
    assert (answer(1e-8) - base).abs().max() > 1e-9


INDEXING = {
    "Gather": "((T([5, 7], f32), T([3, 20], i64)), {'axis': 1})",
    "GatherElements": "((T([5, 7], f32), T([30, 7], i32)), {})",
    "GatherND": "((T([2, 5, 3, 4], f32), T([2, 9, 2], i64)), {'batch_dims': 1})",
    "ScatterElements": "((T([5, 7], f32), T([5, 6], i64), T([5, 6], f32)), {'axis': 1})",
    "ScatterND": "((T([4, 3, 2], f32), T([11, 2], i64), T([11, 2], f32)), {})",
    "OneHot": "((T([40], i64), T([], i64, values=[6]), T([2], f32)), {})",
    "NegativeLogLikelihoodLoss": "((T([30, 5], f32), T([30], i64)), {'ignore_index': 2})",
    "SoftmaxCrossEntropyLoss": "((T([30, 5], f32), T([30], i64), T([5], f32)), {})",
    "ReverseSequence": "((T([6, 4], f32), T([4], i64)), {})",
    "MaxUnpool": "((T([1, 2, 3, 3], f32), T([1, 2, 3, 3], i64)), {'kernel_shape': [2, 2], 'strides': [2, 2]})",
    "TensorScatter": "((T([3, 2, 9, 4], f32), T([3, 2, 2, 4], f32), T([3], i64)), {})",
    "RotaryEmbedding": "((T([2, 2, 3, 8], f32), T([11, 4], f32), T([11, 4], f32), T([2, 3], i64)), {})",
    "RoiAlign": "((T([2, 1, 8, 8], f32), T([3, 4], f32), T([3], i64)), {})",
    "Div": "((T([300], i32), T([300], i32)), {})",
    "Acosh": "((T([300], f32),), {})",
}


@pytest.mark.parametrize("op", INDEXING)
def test_drawn_inputs_are_valid_for_onnx_runtime_too(op):
    outcome = judge_case(make_case(f"ai.onnx.{op}", INDEXING[op]), ONNXRUNTIME)
    assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message


def test_a_gather_that_mishandles_negative_indices_is_wrong(device):
    subject = ("ai.onnx.Gather", INDEXING["Gather"], "data, i, axis")
    assert judge(*subject, "return data[:, i]", device=device).status == "passed"
    assert judge(*subject, "return data[:, i.abs() % 7]", device=device).status == "wrong"


def test_gelu_is_not_its_approximation(device):
    subject = ("ai.onnx.Gelu", "((T([3000], f32),), {})", "x")
    assert judge(*subject, "return x * (1 + (x * 0.5**0.5).erf()) / 2", device=device).status == "passed"
    assert judge(*subject, "return torch.nn.functional.gelu(x, approximate='tanh')", device=device).status == "wrong"


def test_attributes_come_by_keyword_and_spare_outputs_are_allowed():
    body = "assert type(epsilon) is float\nreturn torch.native_layer_norm(x, [9], scale, None, epsilon)"
    args = "((T([4, 9], f32), T([9], f32)), {'epsilon': 1, '_opset': 17})"
    assert judge("ai.onnx.LayerNormalization", args, "x, scale, *, epsilon", body).status == "passed"


def test_a_speedup_needs_a_stock_baseline_on_the_device(device):
    timing = judge(
        "ai.onnx.Softsign", "((T([99], f32),), {})", "x", "return x / (1 + x.abs())", device=device, timing=True
    ).timing
    assert (timing.speedup is not None) == (device == "cpu")


@pytest.mark.parametrize(
    ("other", "difference"),
    [(lambda x: [x * 3], "of 99 elements are far apart"), (lambda x: [x[1:]], "[98] against the oracle's [99]")],
)
def test_a_case_on_which_onnx_runtime_is_far_from_the_oracle_is_skipped(monkeypatch, device, other, difference):
    monkeypatch.setattr("opgauge.ops.onnx.standard.onnxruntime_function", lambda _: other)
    outcome = judge("ai.onnx.Softsign", "((T([99], f32),), {})", "x", "return x * 2", device=device)
    assert outcome.status == "skipped"
    assert "ONNX Runtime and the oracle disagree on the output" in outcome.message
    assert difference in outcome.message


def test_expected_outputs_settle_a_disagreement_and_the_other_answer_does_not_loosen_the_bound(monkeypatch, tmp_path):
    monkeypatch.setattr("opgauge.ops.onnx.standard.onnxruntime_function", lambda _: lambda x: [x * 3])
    case = load_test_json(tmp_path, "Softsign", inputs={"x": port([1, 3])}, outputs={"y": port([0.5, 0.75])})
    assert judge_case(case, ONNXRUNTIME).status == "wrong"


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("Nothing", "((), {})", "no standard operator Nothing"),
        ("Add", "((T([2], f32), T([3], f32)), {})", "not a valid call of Add"),
        ("Add", "((T([2], f32), T([2], f32)), {'alpha': 1})", "no attribute `alpha`"),
        ("Reshape", "((T([6], f32), T([2], i64)), {})", "`shape` of ai.onnx.Reshape cannot hold just any values"),
        ("RandomNormalLike", "((T([6], f32),), {})", "random numbers"),
        ("SequenceConstruct", "((T([6], f32),), {})", "a sequence"),
    ],
)
def test_a_case_that_cannot_be_judged_says_why(op, args, reason):
    outcome = judge_case(make_case(f"ai.onnx.{op}", args), ONNXRUNTIME)
    assert (outcome.status, reason in outcome.message) == ("skipped", True), outcome.message


def port(values, dtype="float32", **more):
    return {
        "dtype": dtype,
        "shape": numpy.shape(values),
        "data": {"kind": "values", "values": numpy.ravel(values).tolist()},
    } | more


def load_test_json(tmp_path, op, **case):
    path = tmp_path / f"ai.onnx.{op}.test.json"
    path.write_text(json.dumps({"fixtureArrays": {"ramp": [-1, "Infinity", 3]}, "cases": [case]}))
    return load_cases(path)[0]


def test_ports_are_placed_by_name_and_values_by_reference(tmp_path):
    ramp = port([0, 0, 0]) | {"data": {"kind": "values", "values": {"$ref": "#/fixtureArrays/ramp"}}}
    case = load_test_json(tmp_path, "Clip", inputs={"MAX": port(2), "x": ramp}, outputs={"y": port([-1, 2, 2])})
    assert case.args == "((T([3], f32, values=[-1.0, inf, 3.0]), None, T([], f32, values=[2.0])), {})"
    assert judge_case(case, ONNXRUNTIME).status == "passed"


def test_a_file_that_expects_other_values_than_the_oracle_is_not_judged(tmp_path):
    def outcome(tolerance):
        outputs = {"c": port([3.5], tolerance=tolerance)}
        return judge_case(
            load_test_json(tmp_path, "Add", inputs={"a": port([1]), "b": port([2])}, outputs=outputs), ONNXRUNTIME
        )

    assert outcome(0.6).status == "passed"
    assert "the file expects 3.5 as element 0 of the output, but the oracle gives 3" in outcome(0).message


def test_a_formula_gets_seeded_values_and_a_notice(tmp_path, caplog):
    filled = {"dtype": "float32", "shape": [4], "data": {"kind": "fillFloat32", "sinStep": 0.1, "scale": 0.5}}
    assert re.fullmatch(
        r"\(\(T\(\[4\], f32, seed=\d+, scale=0.5\),\), {}\)", load_test_json(tmp_path, "Abs", inputs={"x": filled}).args
    )
    assert "our own seeded values" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"kind": "values", "values": {"$ref": "#/fixtureArrays/gone"}}, "names none of the file's fixtureArrays"),
        ({"kind": "values", "values": [1, 2]}, "needs 1 values, not 2"),
        ({"kind": "spiral"}, "'spiral' is unsupported"),
    ],
)
def test_bad_test_data_names_its_cause(tmp_path, data, cause):
    with pytest.raises(OpgaugeError, match=f"test.json, line 1: .*{cause}"):
        load_test_json(tmp_path, "Abs", inputs={"x": port([1]) | {"data": data}})


@pytest.mark.thorough
def test_onnx_runtime_passes_hugging_faces_add_and_scan_cases(tmp_path, data):
    done = opgauge("run", data / "webgpu", "--kernels", "onnxruntime", "--no-timing", "--no-edge", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json_rows("results", tmp_path)
    assert [(row["op"], row["status"]) for row in rows] == [("ai.onnx.Add", "passed")] * 51 + [
        ("ai.onnx.Scan", "passed")
    ] * 11


def test_onnx_runtime_declines_a_scan_of_no_steps():
    assert (
        judge_case(make_case("ai.onnx.Scan", "((T([2], f32), T([0, 2], f32)), {})"), ONNXRUNTIME).status == "declined"
    )


@pytest.mark.parametrize(("size", "elements"), [(64, 64 * 64), (4096, None)])
def test_the_search_leaves_out_a_gather_whose_answer_is_huge(size, elements):
    arguments = parse_arguments(f"((T([2, {size}], f32), T([{size}], i64)), {{}})")
    assert largest_output("ai.onnx.Gather", arguments, runtime("cpu")) == elements


@pytest.mark.thorough
def test_the_suite_has_the_same_ids_in_every_process():
    collector = CaseCollector()
    for row in onnx_suite.read_onnx_suite():
        collector.add(row, "onnx")
    assert [row["id"] for row in json_rows("cases", "onnx")] == [case.id for case in collector.cases()]
