"""`opgauge new`: what it writes can be judged as it stands."""

import ast

import pytest
from support import json_rows, opgauge, write_trace

import opgauge as api
from opgauge.scaffold.languages import LANGUAGES
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import skeleton
from opgauge.scaffold.targets import by_operator, cases_by_operator


@pytest.mark.thorough
def test_a_whole_suite_is_scaffolded_and_every_skeleton_takes_its_calls(tmp_path):
    assert opgauge("new", "starter", "--out", tmp_path / "k").returncode == 0
    options = ["--kernels", tmp_path / "k", "--device", "cpu", "--no-edge", "--max-bytes", "2MB"]
    opgauge("run", tmp_path / "k", *options, "--out", tmp_path / "run")
    rows = json_rows("results", tmp_path / "run")
    assert {row["status"] for row in rows} == {"declined"}
    assert {"ai.onnx.Scan", "aten.cat.default", "aten.new_ones.default"} <= {row["op"] for row in rows}


def test_one_operator_gets_its_schema_and_most_used_cases_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "net.txt").write_text(
        "Operator: aten.add.Tensor\n" + "".join(f"cnt: {n}, ((T([{n}], f32), 1), {{}})\n" for n in range(1, 13))
    )
    first = tmp_path / opgauge("new", "add", "net.txt", "--language", "pytorch", cwd=tmp_path).stdout.strip()
    text = first.read_text()
    assert first == tmp_path / "kernels/add__Tensor/add__Tensor_implementation_v1.py"
    assert "# aten::add.Tensor(Tensor self" in text and "def add__Tensor_kernel_impl(self, other, *, alpha=1):" in text
    assert [case.count for case in api.load_cases(first.parent)] == list(range(12, 2, -1))
    second = tmp_path / opgauge("new", "aten.add.Tensor", "--language", "cuda", cwd=tmp_path).stdout.strip()
    assert (second.name, first.read_text()) == ("add__Tensor_implementation_v2.cu", text)
    assert "at::Tensor add__Tensor(at::Tensor self, at::Tensor other, double alpha) {" in second.read_text()


def test_every_known_operator_has_a_signature_in_every_python_language():
    cases = by_operator([*api.load_cases("opinfo", "modern"), *api.load_cases("onnx", ops="Concat,Conv,Gemm,Clip")])
    for op, own in cases.items():
        ast.parse(skeleton(op, signature_of(op, own), "pytorch"))
    for name, language in LANGUAGES.items():
        if language.suffix == ".py":
            ast.parse(skeleton("aten.relu.default", signature_of("aten.relu.default", []), name))
    assert signature_of("ai.onnx.Concat", cases["ai.onnx.Concat"]).python_parameters == "*inputs, axis=None"
    assert signature_of("aten.uniform_.default", []).python_parameters.startswith("self, from_=0.0, to=1.0, *")


def test_a_name_stands_for_its_overloads_and_no_other_operator():
    assert set(cases_by_operator(["silu", "mean"])) == {"aten.silu.default", "aten.mean.default", "aten.mean.dim"}


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (["sofmax.int"], "it has aten.softmax.int"),
        (["gelu", "net.txt"], "no case of aten.gelu"),
        (["a.csv"], "no such"),
    ],
)
def test_a_bad_target_is_named(tmp_path, targets, words):
    write_trace(tmp_path / "net.txt", "aten.relu.default", "((T([1], f32),), {})")
    done = opgauge("new", *targets, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, (tmp_path / "kernels").exists()) == (2, True, False), done.stderr
