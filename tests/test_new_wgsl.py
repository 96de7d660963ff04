"""`opgauge new` for WebGPU: ONNX's operators by name, skeletons that suit them, and whole packages."""

import json

import pytest
from skeletons import CALLS, case_of, kernel_of, started
from support import judge_case, make_case

from opgauge import load_cases
from opgauge.cli import main
from opgauge.scaffold import patterns
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import skeleton
from opgauge.scaffold.targets import cases_by_operator

MODEL = {
    "ai.onnx.MatMul": "((T([5, 4], f32), T([4, 3], f32)), {})",
    "ai.onnx.MatMulInteger": "((T([5, 4], u8), T([4, 3], i8)), {})",
    "ai.onnx.Gather": "((T([9], f32), T([2, 3], i64)), {})",
    "ai.onnx.ReduceMean": "((T([2, 7], f32),), {'axes': [-1], '_opset': 13})",
    "ai.onnx.Softmax": "((T([2, 3, 4], f32),), {'_opset': 11})",
    "ai.onnx.TopK": "((T([2, 7], f32), T([1], i64, values=[3])), {'_outputs': 2})",
    "ai.onnx.Scan": "((T([2], f32), T([5, 2], f32)), {'reverse': 1})",
    "com.microsoft.FastGelu": "((T([8], f32),), {})",
    "aten.softmax.int": "((T([2, 3], f32), 1), {})",
}


@pytest.fixture
def new(tmp_path, monkeypatch):
    """Runs the command in a folder that has model.jsonl."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.jsonl").write_text("".join(f"{json.dumps({'op': op, 'args': MODEL[op]})}\n" for op in MODEL))
    return lambda *arguments: main(["new", *arguments], standalone_mode=False)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("MatMul", "ai.onnx.MatMul"),
        ("matmul", "ai.onnx.MatMul"),
        ("Softmax", "ai.onnx.Softmax"),
        ("softmax", "aten.softmax.int"),
        ("FastGelu", "com.microsoft.FastGelu"),
        ("com.microsoft.FastGelu", "com.microsoft.FastGelu"),
    ],
)
def test_a_name_is_looked_up_in_the_source(new, name, op):
    assert list(cases_by_operator([name, "model.jsonl"])) == [op]


def test_an_onnx_matrix_product_gets_a_tiled_skeleton_that_declines(new, tmp_path):
    assert new("MatMul", "model.jsonl", "--language", "wgsl") == 0
    text = (tmp_path / "kernels/ai__onnx__MatMul/ai__onnx__MatMul_implementation_v1.py").read_text()
    assert "def ai__onnx__MatMul_kernel_impl(A, B):\n    raise NotImplementedError" in text and "a_tile" in text


@pytest.mark.parametrize(
    ("op", "args", "words", "operands"),
    [
        ("aten.addmm.default", "((T([3], f32), T([5, 4], f32), T([4, 3], f32)), {})", "a_tile", "a, b = mat1, mat2"),
        ("aten.sum.dim_IntList", "((T([5, 4], f32), [1]), {})", "workgroup_sum", "a = self"),
        ("aten.mul.Tensor", "((T([5], f32), 2), {})", "copies its input", "a = self"),
        ("aten.cat.default", "(([T([5], f32), T([5], f32)],), {})", "source_of", "a = tensors[0]"),
        ("ai.onnx.Sum", "((T([5], f32), T([5], f32)), {})", "adds them", "a, b = data_0[0], data_0[1]"),
        ("ai.onnx.Gather", MODEL["ai.onnx.Gather"], "source_of", "a = data"),
    ],
)
def test_the_skeleton_and_its_operands_suit_the_operator(op, args, words, operands):
    text = skeleton(op, signature_of(op, [make_case(op, args)]), "wgsl")
    assert words in text and f"    {operands}\n" in text


def test_an_optional_input_before_a_required_one_has_no_default():
    table, vector = "T([9, 4], f32)", "T([4], f32)"
    args = f"((T([1, 3], i32), None, {table}, {table}, None, {vector}, {vector}), {{}})"
    case = make_case("com.microsoft.EmbedLayerNormalization", args)
    assert "segment_embedding, gamma, beta, mask=None" in signature_of(case.op, [case]).python_parameters


def test_every_pattern_has_a_call_in_these_tests():
    assert {each.name for each in vars(patterns).values() if isinstance(each, patterns.Pattern)} == set(CALLS)
    assert [patterns.pattern_for(case_of(name).op, 2).name for name in CALLS] == list(CALLS)


@pytest.mark.webgpu
@pytest.mark.parametrize("as_package", [False, True], ids=["python", "package"])
@pytest.mark.parametrize("pattern", CALLS)
def test_once_it_stops_declining_a_skeleton_is_right_for_the_simplest_of_its_kind(tmp_path, pattern, as_package):
    case = case_of(pattern)
    outcome = judge_case(case, started(tmp_path, case, as_package=as_package), device="webgpu")
    assert outcome.status == "passed", outcome.message


@pytest.mark.webgpu
def test_a_new_package_loads_without_a_notice_and_declines_its_own_cases(new, tmp_path, caplog):
    assert new("model.jsonl", "--package") == 0
    packages = {folder.name: folder for folder in (tmp_path / "kernels").iterdir()}
    assert set(packages) == {op for op in MODEL if not op.startswith("aten.")}
    for op, folder in packages.items():
        (case,) = load_cases(folder)
        outcome = judge_case(case, kernel_of(folder, op), device="webgpu")
        assert (outcome.status, "`isWritten` is not true" in outcome.message) == ("declined", True), outcome.message
    assert caplog.text == ""

    def args(op):
        return load_cases(packages[op])[0].args

    assert args("ai.onnx.TopK") == "((T([2, 7], f32),), {'_outputs': 2, 'k': 3})"
    assert args("ai.onnx.Scan") == MODEL["ai.onnx.Scan"]
    # Softmax changed its meaning at opset 13, and bench.json cannot name an opset.
    assert "'_opset': 11" in args("ai.onnx.Softmax") and (packages["ai.onnx.Softmax"] / "cases.jsonl").exists()
    gather = json.loads((packages["ai.onnx.Gather"] / "build/webgpu/manifest.json").read_text())
    assert gather["inputs"]["indices"] == {"dtype": "Tind", "storage": "int32", "narrowing": "checked"}
    assert new("MatMul", "model.jsonl", "--package") == 0 and (tmp_path / "kernels/ai.onnx.MatMul-v2").is_dir()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["MatMull", "model.jsonl"], "no case of ai.onnx.MatMull; there are cases of ai.onnx.MatMul"),
        (["aten.softmax.int", "model.jsonl", "--package"], "no case of aten.softmax.int"),
        (["MatMul", "model.jsonl", "--package", "--language", "cuda"], "is written in wgsl"),
    ],
)
def test_what_cannot_be_started_is_named(new, tmp_path, capsys, arguments, words):
    assert (new(*arguments), words in capsys.readouterr().err, (tmp_path / "kernels").exists()) == (2, True, False)
