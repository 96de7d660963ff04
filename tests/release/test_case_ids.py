"""A case keeps its id, since stored results and users' scripts refer to it."""

import json

import pytest

import opgauge
from release.surface import SUITES, recorded, suite_ids

SPELLINGS = [
    ("07159c0e462ada1d", "aten.relu.default", "((T([2, 3], f16),), {})"),
    ("07159c0e462ada1d", "aten.relu.default", "([T((2,3), torch.float16, stride=[3, 1])],{})"),
    ("07159c0e462ada1d", "aten.relu", "((T([2, 3], 'F16'),), {})"),
    ("2f2e8dce7cc4b374", "aten.relu.default", "((T([2, 3], f16, stride=(1, 2)),), {})"),
    ("2f2e8dce7cc4b374", "aten.relu.default", "((T([2, 3], f16, (1, 2)),), {})"),
    ("e8fca085d0bd4165", "aten.relu.default", "((T([], bf16),), {})"),
    ("dd3aaab2e4f66382", "aten.add.Tensor", "((T([4], f32), 2), {})"),
    ("6750cbf6a22c00e3", "aten.add.Tensor", "((T([4], f32), 2.0), {})"),
    ("42d53af2065b1415", "aten.add.Tensor", "((T([4], f32), 0.00001), {'alpha': -1e30})"),
    ("ba48cf7523a34e90", "aten.clamp.default", "((T([4], f64), -inf, nan), {})"),
    ("cea6026b9035da46", "aten.sum.dim_IntList", "((T([4, 5], i64), (0, -1), True, None), {})"),
    ("c4ba1b0b942e6596", "aten.cat.default", "(([T([1], b8), T([0], b8)], 0), {})"),
    ("f3528599c60357de", "aten.gelu.default", "((T([4], f32),), {'approximate': \"tanh\"})"),
    ("a22d932d56cc50d4", "aten.zeros.default", "(([2],), {'dtype': f16, 'layout': torch.strided, 'device': 'cuda'})"),
    (
        "a22d932d56cc50d4",
        "aten.zeros.default",
        "(([2],), {'device': 'cuda', 'layout': th.strided, 'dtype': torch.float16})",
    ),
    ("1aabe35d1d6efc38", "aten.clone.default", "((T([2], f8e4m3fn),), {'memory_format': torch.channels_last})"),
    ("3e51b82e4cc8ab9f", "ai.onnx.Abs", "((T([2], f32, values=[1, -0.5]),), {})"),
    ("2cabe3e9fb10dd83", "ai.onnx.Abs", "((T([2], f32, scale=0.1, seed=741),), {})"),
]


@pytest.mark.parametrize("suite", SUITES)
def test_a_bundled_suite_has_the_same_ids(suite):
    assert suite_ids(suite) == recorded("suites")[suite]


@pytest.mark.parametrize(("case_id", "op", "args"), SPELLINGS)
def test_a_spelling_has_the_same_id(tmp_path, case_id, op, args):
    (tmp_path / "model.jsonl").write_text(json.dumps({"op": op, "args": args}))
    assert [case.id for case in opgauge.load_cases(tmp_path / "model.jsonl")] == [case_id]
