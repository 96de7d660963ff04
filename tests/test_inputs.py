import torch

from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments


def inputs(op, args, seed=0, device="cpu"):
    return Inputs(find_operator(op, parse_arguments(args), device), seed, torch.device(device))


def test_seeded_signed_and_strided(device):
    args = "((T([30, 40], f16, stride=(100, 2)), T([30, 40], f16, stride=(0, 1))), {})"
    first, again, other = (inputs("aten.add.Tensor", args, seed, device).copy().tensors for seed in (1, 1, 2))
    assert [tensor.stride() for tensor in first] == [(100, 2), (0, 1)]
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0])
    assert first[0].min() < -2 < 2 < first[0].max()


def test_tensors_of_one_spec_differ():
    first, second = inputs("aten.cat.default", "(([T([9], f32), T([9], f32)],), {})").copy().tensors
    assert not torch.equal(first, second)


def test_every_copy_is_its_own():
    made = inputs("aten.relu.default", "((T([5], f64),), {})")
    made.copy().tensors[0].zero_()
    made.wide_copy().tensors[0].zero_()
    assert made.copy().tensors[0].count_nonzero() == 5


def test_indices_are_valid_and_hold_the_values_that_matter(device):
    args = "((T([4, 50, 2], f16), T([4, 50], i64, stride=(0, 3)), 90000, 77, False), {})"
    indices = inputs("aten.embedding_dense_backward.default", args, device=device).copy().tensors[1][0].tolist()
    assert (min(indices), max(indices)) == (0, 89999)
    assert indices.count(77) > 1


def test_a_case_files_scale_is_honoured():
    args = "((T([8], f32), T([5000, 8], f32, seed=4, scale=0.01)), {})"
    assert 0.0095 < inputs("ai.onnx.Scan", args).copy().tensors[1].std() < 0.0105
