"""Rules for the operators on tensors that are quantised to bytes, standard and contrib alike."""

import math
from collections.abc import Mapping

from opgauge.ops.domains import Between, Domain, Positive
from opgauge.ops.rule import Named, Rule
from opgauge.records.arguments import CONTRIB, Dtype, TensorSpec

Domains = Mapping[str, Domain]

BYTES = Between(0, 255)
SCALES = Between(0.002, 0.02)
BIASES = Between(-5000, 5000)
# About the size of a drawn byte without its zero point, and the size that a quantised output should have.
USUAL_STEPS = 64


def quantised(values: TensorSpec, name: str, zero_point: str) -> Domains:
    """For an operand of a product. Signed values get seven bits, since with eight a CPU without VNNI saturates."""
    if values.dtype is Dtype.u8:
        return {name: BYTES, zero_point: Between(112, 144)}
    return {name: Between(-64, 63), zero_point: Between(-8, 8)}


def _weights(values: TensorSpec, name: str, zero_point: str) -> Domains:
    """For an operator of which ONNX Runtime wants the same zero point in every channel."""
    middle = 128 if values.dtype is Dtype.u8 else 0
    return {**quantised(values, name, zero_point), zero_point: Between(middle, middle)}


def _around(scale: float) -> Between:
    return Between(scale * 0.75, scale * 1.25)


def _product_scales(a: Named, terms: int, first: str, second: str) -> Domains:
    """Chooses the scales that the case leaves open so that the output fills its range, and seldom saturates."""
    x, w, y = (
        abs(spec.values[0]) if spec and spec.values else 0
        for spec in (getattr(a, first), getattr(a, second), a.y_scale)
    )
    growth = USUAL_STEPS * math.sqrt(max(terms, 1))
    x = x or SCALES.high
    w = w or (y / (x * growth) if y else SCALES.low)
    return {first: _around(x), second: _around(w), "y_scale": _around(x * w * growth)}


def _matmul(a: Named) -> Domains:
    operands = {**quantised(a.a, "a", "a_zero_point"), **quantised(a.b, "b", "b_zero_point")}
    return {**operands, **_product_scales(a, a.a.shape[-1], "a_scale", "b_scale")}


def _integer_matmul(a: Named) -> Domains:
    first = {} if a.A.dtype.is_float else quantised(a.A, "A", "a_zero_point")
    return {**first, **quantised(a.B, "B", "b_zero_point"), "a_scale": SCALES, "b_scale": SCALES}


def _gemm(a: Named) -> Domains:
    scales = _product_scales(a, a.A.shape[0 if a.transA else -1], "a_scale", "b_scale")
    return {**_integer_matmul(a), **scales, "C": BIASES}


def _integer_conv(a: Named) -> Domains:
    return {**quantised(a.x, "x", "x_zero_point"), **_weights(a.w, "w", "w_zero_point")}


def _conv(a: Named) -> Domains:
    scales = _product_scales(a, math.prod(a.w.shape[1:]), "x_scale", "w_scale")
    return {**_integer_conv(a), **scales, "B": BIASES}


def _lstm(a: Named) -> Domains:
    """Small weights keep the recurrence from being chaotic. Where the case gives the scales, the integers shrink."""
    domains: dict[str, Domain] = {"sequence_lens": Between(1, a.X.shape[0])}
    for name, weights in (("W", a.W), ("R", a.R)):
        largest, middle = 1 / (2 * math.sqrt(max(weights.shape[1], 1))), 128 if weights.dtype is Dtype.u8 else 0
        scale = max(map(abs, getattr(a, f"{name}_scale").values or [0])) or largest / USUAL_STEPS
        steps = round(min(max(largest / scale, 1), USUAL_STEPS - 1))
        domains[name], domains[f"{name}_scale"] = Between(middle - steps, middle + steps), _around(scale)
        domains[f"{name}_zero_point"] = Between(middle, middle)
    return domains


def _by_dtype(a: Named) -> Domains:
    """For an operator in which every float is a scale, and every byte but a zero point may hold any value."""
    ranges = {Dtype.u8: BYTES, Dtype.i8: Between(-128, 127)}
    specs = {name: each for name, each in vars(a).items() if isinstance(each, TensorSpec) and "zero" not in name}
    return {name: ranges.get(spec.dtype, _around(SCALES.high)) for name, spec in specs.items()}


_CONVERSIONS = {
    "QuantizeLinear": Rule(values=lambda _: {"y_scale": Positive()}),
    "DequantizeLinear": Rule(values=lambda _: {"x_scale": Positive()}),
}
_ELEMENTWISE = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax"
_CONTRIB = {
    **_CONVERSIONS,
    **{f"QLinear{name}": Rule(values=_by_dtype) for name in _ELEMENTWISE.split()},
    **dict.fromkeys(
        ["MatMulIntegerToFloat", "DynamicQuantizeMatMul"], Rule(values=_integer_matmul, terms=lambda a: a.A.shape[-1])
    ),
    "QGemm": Rule(values=_gemm),
    "DynamicQuantizeLSTM": Rule(values=_lstm),
}

RULES = {
    **_CONVERSIONS,
    "MatMulInteger": Rule(values=_integer_matmul),
    "ConvInteger": Rule(values=_integer_conv),
    "QLinearMatMul": Rule(values=_matmul),
    "QLinearConv": Rule(values=_conv),
    **{CONTRIB + name: rule for name, rule in _CONTRIB.items()},
}
