"""The fields of bench.json and test.json files, as Hugging Face's packages use them."""

import json
import math

import pytest
import torch
from support import judge, judge_case, make_case, search

from opgauge import OpgaugeError, load_cases
from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import case_id
from opgauge.records.kernel import Kernel

pytest.importorskip("onnx")
ONNXRUNTIME = Kernel(name="onnxruntime")


def port(shape, dtype="float32", **fields):
    return {"dtype": dtype, "shape": shape, **fields}


def listed(values, dtype="float32", **fields):
    return port([len(values)], dtype, data={"kind": "values", "values": values}, **fields)


def load(folder, name, /, *cases, **top):
    (folder / "bench.json").write_text(json.dumps({"op": f"ai.onnx.{name}", "cases": cases, **top}))
    return load_cases(folder / "bench.json")


def drawn(case):
    operator = find_operator(case.op, parse_arguments(case.args), "cpu")
    return Inputs(operator, 0, torch.device("cpu"))


@pytest.mark.parametrize("count", [6, 600], ids=["spelled out", "made by the judge"])
@pytest.mark.parametrize(
    ("dtype", "fields", "value_at"),
    [
        ("float32", {"dist": "constant", "value": "-Infinity"}, lambda i, n: -math.inf),
        ("int64", {"data": {"kind": "constant", "value": str(2**62 + 1)}}, lambda i, n: 2**62 + 1),
        ("uint32", {"data": {"kind": "cycle", "values": {"$ref": "#/fixtureArrays/a~1b"}}}, lambda i, n: i % 4 + 5),
        ("float32", {"data": {"kind": "linspace", "start": -1, "end": 3}}, lambda i, n: -1 + 4 * i / (n - 1)),
        ("int32", {"dist": "linearMod", "mod": 50, "step": 17, "offset": 3, "seed": 9}, lambda i, n: (3 + 17 * i) % 50),
        ("bool", {"dist": "linearMod", "mod": 2}, lambda i, n: i % 2),
        ("float16", {"data": {"kind": "negativeInfinity"}}, lambda i, n: -math.inf),
        ("float16", {"dist": "empty"}, lambda i, n: 0),
    ],
)
def test_a_pattern_gives_its_values(tmp_path, count, dtype, fields, value_at):
    entry = {"inputs": {"x": port([count], dtype, **fields)}}
    inputs = drawn(*load(tmp_path, "Identity", entry, fixtureArrays={"a/b": [5, 6, 7, 8]}))
    wanted = [value_at(i, count) for i in range(count)]
    for each in (inputs, inputs.renewed(1)):
        assert each.originals[0].storage.tolist() == (pytest.approx(wanted, abs=1e-6) if "float" in dtype else wanted)


@pytest.mark.parametrize(
    ("dtype", "fields", "low", "high"),
    [
        ("float32", {"dist": "uniform", "scale": 1.8, "offset": -0.9}, -0.9, 0.9),
        ("float32", {"dist": "uniform", "scale": 32, "signed": False}, 0, 32),
        ("float32", {"dist": "uniform", "scale": 2}, -2, 2),
        ("float32", {"dist": "uniform", "min": 3, "max": 4}, 3, 4),
        ("float32", {"dist": "randint", "min": 6, "max": 10}, 6, 9),
        ("float32", {"scale": 0.001, "offset": 7}, 7, 7),
        ("int8", {"dist": "uniform", "min": -128, "max": 128}, -128, 127),
        ("uint32", {"min": 0, "max": 40}, 0, 39),
        ("uint8", {"dist": "q4pair"}, 0, 255),
        ("bool", {"dist": "randint", "min": 0, "max": 1}, 0, 1),
    ],
)
def test_a_draw_fills_its_range_in_every_call(tmp_path, dtype, fields, low, high):
    inputs = drawn(*load(tmp_path, "Identity", {"inputs": {"x": port([9000], dtype, seed=1, **fields)}}))
    for each in (inputs, inputs.renewed(1)):
        values = each.originals[0].storage.double()
        assert (float(values.min()), float(values.max())) == pytest.approx((low, high), abs=0.02)


def test_a_draw_that_would_break_the_operators_rule_gives_way_to_it(tmp_path):
    (log,) = load(tmp_path, "Log", {"inputs": {"x": port([900], dist="uniform")}})
    assert drawn(log).originals[0].storage.min() > 0
    rows = {"data": port([99]), "indices": port([90, 1], "int32", min=0, max=99), "updates": port([90])}
    assert len(drawn(*load(tmp_path, "ScatterND", {"inputs": rows})).originals[1].storage.unique()) == 90


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ("f32, dist=['zipf', 1]", "starts with one of"),
        ("f32, dist=['uniform', 1]", "takes low, high"),
        ("f32, dist=['uniform', 2, 1]", "low to be less"),
        ("f32, dist=['linspace', 0, inf]", "finite numbers"),
        ("i32, dist=['modular', 1, 0, 0]", "modulus from 1"),
        ("i32, dist=['uniform', 0, 9]", "use 'randint'"),
        ("u8, dist=['randint', 0, 300]", "cannot hold the value 299"),
        ("f32, stride=(0,), dist=['cycle', 1]", "cannot have values, strides"),
        ("f32, seed=1, dist=['cycle', 1]", "cannot have a seed"),
    ],
)
def test_a_bad_distribution_names_its_cause(tensor, cause):
    with pytest.raises(ValueError, match=cause):
        parse_arguments(f"((T([4], {tensor}),), {{}})")


def test_metrics_and_tunables_are_kept(tmp_path, caplog):
    metrics = [
        {"type": "bandwidth", "name": "io", "value": "args.count * dtypeBytes(args.dtype) * 2"},
        {"type": "gflops", "value": "3 * numel(shapes.x)"},
    ]
    entry = {"inputs": {"x": port([8])}, "vars": {"count": "8", "dtype": "float16"}, "bench": {"metrics": metrics}}
    again = entry | {"tunables": {"WIDTH": 8}, "tunableSpace": {"DEPTH": [1, 2]}, "requires": {"features": []}}
    (case,) = load(tmp_path, "Neg", entry, again, tunableSpace={"WIDTH": [64.0, "128"]})
    assert dict(case.tunable_space) == {"WIDTH": (64, 128, 8), "DEPTH": (1, 2)}
    assert not caplog.text
    timing = judge_case(case, ONNXRUNTIME, timing=True).timing
    assert (timing.nbytes, timing.flops) == (32, 24)


def test_what_is_unknown_costs_a_notice_or_one_case(tmp_path, caplog):
    def entry(size, fields=(), **more):
        return {"name": f"n{size}", "inputs": {"x": port([size]) | dict(fields)}, **more}

    cases = load(
        tmp_path,
        "Neg",
        entry(1, {"dist": "zipf"}),
        entry(2, {"dtype": "int4"}),
        entry(3, {"shape": ["n"]}),
        entry(4, attrs={"body": {"nodes": []}}),
        entry(300_000, {"data": {"kind": "values", "values": [0.125] * 300_000}}),
        entry(5, {"data": {"kind": "spiral"}}),
        entry(6, {"colour": 1}, bench={"metrics": [{"type": "bandwidth", "value": "args.gone"}]}),
        entry(7, tunableSpace={"WIDTH": "wide"}),
        {"name": "n8", "inputs": {"x": listed([1])}, "outputs": {"y": port([1], data={"kind": "spiral"})}},
    )
    assert [case.name for case in cases] == ["n6", "n7", "n8"]
    notices = ["line 1: left out case 'n1': 'x': the distribution 'zipf'", "unknown dtype 'int4'", "1 more cases"]
    for notice in [*notices, "inputs.*.colour", "metric 'args.gone'", "a tunableSpace", "an expected output"]:
        assert notice in caplog.text
    with pytest.raises(OpgaugeError, match="'zipf' is unsupported"):
        load(tmp_path, "Neg", entry(1, {"dist": "zipf"}))


def test_patterns_and_tolerances_check_the_oracle(tmp_path):
    def outcome(**tolerances):
        ones, nearly = ({"data": {"kind": "constant", "value": value}} for value in (1, -1.25))
        entry = {"inputs": {"x": port([100], **ones)}, "outputs": {"y": port([100], **nearly)}, **tolerances}
        return judge_case(*load(tmp_path, "Neg", entry), ONNXRUNTIME).status

    assert [outcome(), outcome(tolerance=0.3), outcome(relTolerance=0.21)] == ["skipped", "passed", "passed"]


def test_a_manifest_names_the_operator_and_places_its_ports(tmp_path):
    ports = {"x": {"onnx": "input"}, "floor": {"onnx": "min"}, "ceiling": {"onnx": "max"}}
    (tmp_path / "manifest.json").write_text(json.dumps({"domain": "ai.onnx", "name": "Clip", "inputs": ports}))
    (tmp_path / "test.json").write_text(json.dumps({"cases": [{"inputs": {"ceiling": port([]), "x": port([3])}}]}))
    (case,) = load_cases(tmp_path / "test.json")
    assert (case.op, case.args) == ("ai.onnx.Clip", "((T([3], f32), None, T([], f32)), {})")


def test_the_ports_of_a_contrib_operator_leave_gaps_and_take_narrow_indices(tmp_path):
    rows, row = port([2, 8]), port([8])
    norm = {"inputs": {"inputT": rows, "skipT": rows, "gammaT": row, "biasT": row}}
    (case,) = load(tmp_path, "", norm, op="com.microsoft.SkipLayerNormalization")
    assert case.args == "((T([2, 8], f32), T([2, 8], f32), T([8], f32), None, T([8], f32)), {})"
    positions = port([1, 99], "uint32", dist="linearMod", mod=128)
    rotary = {"inputs": {"x": port([1, 99, 8]), "positionIds": positions, "cos": port([128, 4]), "sin": port([128, 4])}}
    outcome = judge_case(*load(tmp_path, "", rotary, op="com.microsoft.RotaryEmbedding"), ONNXRUNTIME)
    assert outcome.status == "passed", outcome.message


def test_a_case_keeps_the_id_that_the_first_release_gave_it(tmp_path):
    entries = [{"args": {"k": k}, "inputs": {"x": port([9], offset=2)}} for k in (3, 4)]
    first, second = load(tmp_path, "TopK", *entries)
    assert first.args == "((T([9], f32, dist=['normal', 2.0]),), {'k': 3})"
    assert first.id == case_id("ai.onnx.TopK", "((T([9], f32),), {})")
    assert second.id == case_id("ai.onnx.TopK", second.args)


@pytest.mark.parametrize(
    ("op", "entry", "output"),
    [
        ("TopK", {"args": {"k": 2}, "inputs": {"x": listed([1, 5, 3])}}, listed([5, 3])),
        ("CumSum", {"args": {"axis": 0}, "inputs": {"x": listed([1, 5, 3])}}, listed([1, 6, 9])),
        ("ReduceSum", {"attrs": {"axes": [0]}, "inputs": {"x": listed([1, 5, 3])}}, listed([9])),
        ("Tile", {"inputs": {"input": listed([7]), "repeats": listed([2], "uint32")}}, listed([7, 7])),
        ("Gather", {"inputs": {"data": listed([7, 8]), "indices": listed([1], "uint32")}}, listed([8])),
        ("Constant", {"attrs": {"value": {"dtype": "int8", "shape": [1], "values": [-3]}}}, listed([-3], "int8")),
        ("ConstantOfShape", {"attrs": {"value": 4}, "inputs": {"x": listed([2], "uint32")}}, listed([4, 4], "float16")),
    ],
)
def test_the_oracle_takes_a_call_as_packages_spell_it(tmp_path, op, entry, output):
    (case,) = load(tmp_path, op, entry | {"outputs": {"y": output}})
    outcome = judge_case(case, ONNXRUNTIME)
    assert (len(case.expected), outcome.status) == (1, "passed"), outcome.message


def test_a_kernel_gets_that_call_as_it_is_spelled_and_is_searched():
    call = ("ai.onnx.ReduceSum", "((T([40, 9], f32, dist=['uniform', 1, 2]),), {'axes': [1]})", "x, axes, keepdims=1")
    right = "return (x.double().sum(axes, keepdim=bool(keepdims))).to(x.dtype)"
    assert judge(*call, right).status == "passed"
    assert judge(*call, right.replace("x.double()", "x.abs()")).status == "passed"
    assert judge(*call, right.replace("x.double()", "x.abs()"), edge="negative_mean").status == "wrong"
    assert {each.status for each in search(*call, right, calls=6)} == {"passed"}
    assert "is not valid" in judge_case(make_case(call[0], "((T([4], f32),), {'axes': 'all'})"), ONNXRUNTIME).message
