"""The oracles of ONNX's operators, against ONNX Runtime and against small worked examples."""

import math
from collections import defaultdict

import pytest
import torch
from onnx_calls import OPERATORS, compare, generated_calls, versions
from onnx_calls.settled import settlement
from support import judge, judge_case, make_case

from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.ops.onnx.oracles import ORACLES
from opgauge.records.argument_text import parse_arguments
from opgauge.records.kernel import Kernel

ONNXRUNTIME = Kernel(name="onnxruntime")
# ONNX Runtime has these only for GPUs, so each has a worked example instead.
WITHOUT_A_CPU_KERNEL = {"BiasAdd", "BiasSoftmax", "BiasSplitGelu", "GemmFastGelu", "GroupNorm"}


def tensor(shape, *values, dtype="f32"):
    return f"T({shape}, {dtype}, values={list(values)})"


def call(*inputs, **attributes):
    return f"(({', '.join(map(str, inputs))},), {attributes})"


def oracle(op, args):
    operator = find_operator(op if "." in op else f"ai.onnx.{op}", parse_arguments(args), "webgpu")
    return Inputs(operator, 0, torch.device("cpu")).wide_copy().run(operator.oracle)


@pytest.mark.thorough
def test_onnx_runtime_agrees_on_every_version_of_every_operator_but_where_that_is_settled():
    verdicts, unexplained = defaultdict(set), []
    for op in OPERATORS:
        for arguments in generated_calls(op, max(len(versions(op)), 3), seed=0):
            verdict, details = compare(op, arguments)
            verdicts[op.rpartition(".")[2]].add(verdict)
            if verdict not in ("agrees", "refused") and not settlement(op, arguments, verdict):
                unexplained.append(f"{op} {arguments}: {verdict}: {details}")
    assert unexplained == []
    compared = {name for name, found in verdicts.items() if found & {"agrees", "imprecise"}}
    assert (verdicts.keys() | {key.rpartition(".")[2] for key in ORACLES}) - compared == WITHOUT_A_CPU_KERNEL


RAMP = tensor([1, 1, 4], 1, 2, 3, 4)
ONE, ZERO = tensor([1], 1), tensor([1], 0)
EXAMPLES = {
    "batch norm uses the running statistics": (
        "BatchNormalization",
        call(RAMP, ONE, ZERO, ONE, tensor([1], 4), epsilon=0.0, momentum=0.9, _opset=9),
        [[0, 0.5, 1, 1.5]],
    ),
    "an old softmax flattens from its axis": ("Softmax", call(tensor([1, 2, 2], 0, 0, 0, 0), _opset=11), [[0.25] * 4]),
    "an old log-softmax does too": ("LogSoftmax", call(tensor([1, 2, 2], 0, 0, 0, 0), _opset=11), [[-math.log(4)] * 4]),
    "an old hardmax does too": ("Hardmax", call(tensor([1, 2, 2], 1, 2, 4, 3), _opset=11), [[0, 0, 1, 0]]),
    "SAME_LOWER pads the start": ("MaxPool", call(RAMP, kernel_shape=[2], auto_pad="SAME_LOWER"), [[1, 2, 3, 4]]),
    "indices count through the channels": (
        "MaxPool",
        call(tensor([1, 2, 2], 1, 2, 4, 3), kernel_shape=[2], _outputs=2),
        [[2, 4], [1, 2]],
    ),
    "what ceil_mode adds is not counted": (
        "AveragePool",
        call(RAMP, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1),
        [[1, 3, 2]],
    ),
    "a dilated SAME keeps the size": (
        "MaxPool",
        call(RAMP, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"),
        [[2, 3, 4, 3]],
    ),
    "an old group norm has a scale for each group": (
        "GroupNormalization",
        call(tensor([1, 2, 1], 1, 3), tensor([1], 5), ONE, num_groups=1, epsilon=0.0, _opset=18),
        [[-4, 6]],
    ),
    "a convolution of no channels gives its bias": (
        "Conv",
        call("T([1, 0, 1], f32)", "T([2, 0, 1], f32)", tensor([2], 3, 4)),
        [[3, 4]],
    ),
    # Half a pixel before the first, the taps are 1, 1, 1 and 2, and the last one weighs -3/32.
    "each cubic tap takes the border's value": (
        "GridSample",
        call(RAMP, tensor([1, 1, 1], -1), mode="cubic", padding_mode="border"),
        [[1 - 3 / 32]],
    ),
    "an old Pad ignores its value at an edge": (
        "Pad",
        call(RAMP, pads=[0] * 5 + [1], mode="edge", value=9.0, _opset=2),
        [[1, 2, 3, 4, 4]],
    ),
    "BiasAdd": ("com.microsoft.BiasAdd", call(RAMP, tensor([4], 0, 0, 1, 1), RAMP), [[2, 4, 7, 9]]),
    "BiasSoftmax repeats its bias over the outer rows": (
        "com.microsoft.BiasSoftmax",
        call(tensor([4, 2], *[0] * 8), tensor([2, 2], 0, 0, 0, 99), axis=1, is_inner_broadcast=0),
        [[0.5, 0.5, 0, 1] * 2],
    ),
    "BiasSplitGelu gates the first half by the second": (
        "com.microsoft.BiasSplitGelu",
        call(RAMP, tensor([4], 1, 1, -3, 6)),
        [[0, 30]],
    ),
    "GemmFastGelu": (
        "com.microsoft.GemmFastGelu",
        call(RAMP, tensor([4, 2], *[1, 1] * 4), tensor([2], 2, -10)),
        [[12, 0]],
    ),
    "GroupNorm has its channels last": (
        "com.microsoft.GroupNorm",
        call(
            tensor([1, 1, 2, 2], 1, 8, 3, 2), tensor([2], 1, 2), tensor([2], 0, 0), groups=2, activation=0, epsilon=0.0
        ),
        [[-1, 2, 1, -2]],
    ),
    "TensorFlow's nearest pixel": (
        "Resize",
        call(
            RAMP,
            "T([0], f32)",
            tensor([3], 1, 1, 0.5),
            _opset=11,
            nearest_mode="floor",
            coordinate_transformation_mode="tf_half_pixel_for_nn",
        ),
        [[2, 4]],
    ),
}


@pytest.mark.parametrize(("op", "args", "expected"), EXAMPLES.values(), ids=EXAMPLES)
def test_the_oracle_gives_what_the_specification_says(op, args, expected):
    assert [each.flatten().tolist() for each in oracle(op, args)] == list(map(pytest.approx, expected))


def test_unsqueeze_takes_its_axes_in_any_order():
    assert oracle("Unsqueeze", call("T([4, 5], f32)", axes=[2, 0], _opset=11))[0].shape == (1, 4, 1, 5)


def test_a_call_on_which_onnx_runtime_departs_from_the_specification_is_skipped():
    _, args, _ = EXAMPLES["a dilated SAME keeps the size"]
    outcome = judge_case(make_case("ai.onnx.MaxPool", args), ONNXRUNTIME)
    assert outcome.status == "skipped"
    assert "its shape is [1, 1, 3] against the oracle's [1, 1, 4]" in outcome.message


def test_a_kernel_shape_must_be_that_of_the_weights():
    """PyTorch's convolution would accept the call, and the search would then blame a kernel that refuses it."""
    outcome = judge_case(make_case("ai.onnx.Conv", call(RAMP, "T([1, 1, 2], f32)", kernel_shape=[1])), ONNXRUNTIME)
    assert (outcome.status, "`kernel_shape` does not match the weights" in outcome.message) == ("skipped", True)


@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ("(x / scale).round()", "passed"),
        ("(x.double() / scale).round()", "passed"),
        ("(x / scale).floor()", "wrong"),
        ("(x / scale + 0.01).round()", "wrong"),
    ],
)
def test_only_a_value_near_a_tie_may_be_quantised_either_way(steps, status):
    body = f"""
        scale = (x.max() - x.min()) / 255
        zero = (-x.min() / scale).round()
        return ({steps} + zero).clamp(0, 255).byte(), scale, zero.byte()
    """
    assert judge("ai.onnx.DynamicQuantizeLinear", call("T([300000], f32)"), "x", body).status == status


@pytest.mark.parametrize(("order", "status"), [("b & 15, b >> 4", "passed"), ("b >> 4, b & 15", "wrong")])
def test_a_kernel_for_a_contrib_operator_is_judged(order, status):
    args = call("T([3, 32], f32)", "T([5, 2, 8], u8)", "T([5, 2], f32)", K=32, N=5, bits=4, block_size=16)
    body = f"return a @ ((torch.stack([{order}], -1).view(5, 2, 16) - 8.0) * scales[..., None]).view(5, 32).T"
    assert judge("com.microsoft.MatMulNBits", args, "a, b, scales, **_", body).status == status


def test_a_derived_call_that_onnx_runtime_calls_invalid_is_not_held_against_a_kernel():
    """The edge case changes the size of the input, which the parts then no longer add up to."""
    args = call("T([2, 64], f32)", tensor([2], 24, 40, dtype="i64"), axis=1, _outputs=2)
    subject = ("ai.onnx.Split", args, "x, parts, axis", "return [each.clone() for each in x.split(parts.tolist(), 1)]")
    assert judge(*subject).status == "passed"
    assert (
        judge(*subject, edge=call("T([2, 19], f32)", tensor([2], 24, 40, dtype="i64"), axis=1, _outputs=2)).status
        == "skipped"
    )


def test_onnx_runtime_is_not_given_the_empty_batch_that_would_abort_it():
    args = call("T([2, 0, 2], f32)", "T([1, 8, 2], f32)", "T([1, 8, 2], f32)", hidden_size=2)
    assert judge_case(make_case("ai.onnx.LSTM", args), ONNXRUNTIME).status == "declined"


def test_a_call_as_a_webgpu_package_spells_it_gets_a_second_opinion_too(monkeypatch):
    monkeypatch.setattr("opgauge.ops.onnx.standard.onnxruntime_function", lambda _: lambda x, axes: [x[:, :1] * 3])
    outcome = judge("ai.onnx.ReduceMax", call("T([5, 9], f32)", axes=[1]), "x, axes", "return x.amax(1, True)")
    assert (outcome.status, "ONNX Runtime and the oracle disagree" in outcome.message) == ("skipped", True)
