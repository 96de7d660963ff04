"""What a WGSL kernel is allowed for the accuracy of its built-in functions, and what it is not."""

import pytest
import torch
from support import judge

from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.ops.wgsl import builtins
from opgauge.records.argument_text import parse_arguments

pytest.importorskip("onnx")

VECTOR = "((T([4096], f32),), {})"
ERF = """
    let t = 1.0 / (1.0 + 0.3275911 * abs(v));
    let sum = ((((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t;
    return sign(v) * (1.0 - sum * exp(-v * v));
"""
# This is the handbook's shorter polynomial, which errs by 2.5e-5.
ROUGH_ERF = """
    let t = 1.0 / (1.0 + 0.47047 * abs(v));
    return sign(v) * (1.0 - ((0.7478556 * t - 0.0958798) * t + 0.3480242) * t * exp(-v * v));
"""


def run_function(op, statements, **settings):
    shader = f"""
        @group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        fn f(v: f32) -> f32 {{ {statements} }}
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
            if id.x < arrayLength(&y) {{ y[id.x] = f(x[id.x]); }}
        }}"""
    body = f"y = wgsl.empty(x.shape, x.dtype)\nwgsl.dispatch({shader!r}, dict(x=x, y=y), workgroups=64)\nreturn y"
    op = op if "." in op else f"ai.onnx.{op}"
    return judge(op, VECTOR, "x", body, prelude="from opgauge import wgsl", device="webgpu", **settings)


@pytest.mark.webgpu
@pytest.mark.parametrize(
    ("op", "statements", "edge", "status"),
    [
        ("Erf", ERF, None, "passed"),
        ("Erf", ERF, "small_values", "passed"),
        ("Erf", ROUGH_ERF, None, "wrong"),
        ("Asin", "return asin(v);", None, "passed"),
        ("Sin", "return sin(v) + 4e-4;", None, "passed"),
        ("Sin", "return sin(v) + 6e-4;", None, "wrong"),
        ("aten.tanh.default", "return tanh(v) + 9e-6;", None, "passed"),
        ("Tanh", "return tanh(v) + 2e-5;", None, "wrong"),
        ("Tanh", "return (exp(v) - exp(-v)) / (exp(v) + exp(-v));", "large_values", "wrong"),
        ("Gelu", "return 0.5 * v * (1.0 + tanh(0.7978846 * (v + 0.044715 * v * v * v)));", None, "wrong"),
        ("Neg", "return 1e-5 - v;", None, "wrong"),
    ],
)
def test_a_shader_may_err_as_far_as_the_specification_says_and_no_further(op, statements, edge, status):
    outcome = run_function(op, statements, edge=edge)
    assert outcome.status == status, outcome.message
    assert "loops" not in (outcome.message or "")
    if status == "passed" and "e-" in statements:
        assert list(outcome.warnings) == ["builtins"]


def test_no_other_device_gets_that_allowance():
    assert judge("ai.onnx.Sin", VECTOR, "x", "return x.double().sin().add(4e-4).float()").status == "wrong"


@pytest.mark.parametrize(
    ("function", "dtype", "x", "error"),
    [
        ("exp", torch.float32, 2, (3 + 2 * 2) * 2**-21),
        ("exp", torch.float16, 2, (1 + 2 * 2) * 2**-8),
        ("log", torch.float32, 1.5, 2**-21),
        ("log", torch.float32, 100, 3 * 2**-21),
        ("cos", torch.float16, 1, 2**-7),
        ("atan", torch.float32, 1, 4096 * 2**-24),
        ("asin", torch.float32, 0.01, 6.81e-5),
        ("tanh", torch.float32, 0.5, 1e-5),
    ],
)
def test_the_errors_are_those_of_the_specifications_table(function, dtype, x, error):
    assert float(getattr(builtins, function)(builtins.exact(torch.tensor(x), dtype)).error) == pytest.approx(error)


ONNX_NAMES = """
    Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Div Elu Erf Exp Gelu Log LogSoftmax Mish Pow Reciprocal Selu Sigmoid
    Sin Sinh Softmax Softplus Sqrt Swish Tan Tanh
"""


def test_every_formula_computes_its_operator():
    names = [f"ai.onnx.{name}" for name in ONNX_NAMES.split()]
    names += [f"com.microsoft.{name}Gelu" for name in ("", "Bias", "Fast", "Quick")]
    for op in [*names, "aten.silu.default", "aten.selu.default", "aten.div.Tensor", "aten.pow.Tensor_Tensor"]:
        count = 2 if any(word in op.lower() for word in ("div", "pow", "bias", "fast")) else 1
        operator = find_operator(op, parse_arguments(f"(({'T([64], f32),' * count}), {{}})"), "webgpu")
        call = Inputs(operator, 0, torch.device("cpu")).wide_copy()
        value, error = operator.builtin_error(operator.bind(call.positional, call.keyword), torch.float32)
        oracle = call.run(operator.oracle)
        torch.testing.assert_close(value, oracle[0] if isinstance(oracle, list) else oracle, rtol=1e-6, atol=1e-9)
        assert 0 < error.median() < 2e-3, op


@pytest.mark.webgpu
def test_an_edge_case_with_no_finite_answer_is_left_out():
    outcome = run_function("Reciprocal", "return 1.0 / v;", edge="zeros")
    assert (outcome.moot, "its answer is not finite" in outcome.message) == (True, True)


@pytest.mark.parametrize("op", ["ReduceSum", "Softmax"])
def test_the_baseline_that_decides_which_edge_cases_are_fair_is_the_cpus(op):
    cpu, webgpu = (find_operator(f"ai.onnx.{op}", parse_arguments(VECTOR), device) for device in ("cpu", "webgpu"))
    inputs = Inputs(cpu, 0, torch.device("cpu"))
    torch.testing.assert_close(inputs.copy().run(webgpu.baseline), inputs.copy().run(cpu.baseline), rtol=0, atol=0)
    assert (cpu.is_stock, webgpu.is_stock) == (True, False)
