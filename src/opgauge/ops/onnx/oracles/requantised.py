"""Oracles of the operators whose output is quantised. Each dequantises, computes in float64 and quantises again.

They leave out the last rounding, so that the judge can see which elements are too near a tie to have one right value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.oracles.activations import along_axis
from opgauge.ops.onnx.oracles.quantised import centred, dynamic_range, integer_product
from opgauge.ops.onnx.oracles.windows import average_pool, conv
from opgauge.ops.operator import Function


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(x, zero) * scale


def _quantised(real: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An exact tie goes to the even number before the zero point is added."""
    steps, limits = real / scale, torch.iinfo(dtype if zero is None else zero.dtype)
    steps = steps.where(steps % 1 != 0.5, steps.round())
    return (steps if zero is None else steps + zero).clamp(limits.min, limits.max)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shapes a scale or a zero point, which may have one value for each index along an axis."""
    return values.view(()) if values.numel() == 1 else values.view(x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim()))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return _quantised(x, _along(scale, x, axis), None if zero is None else _along(zero, x, axis), torch.uint8)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return _real(x, _along(scale, x, axis), None if zero is None else _along(zero, x, axis))


def _dynamic_quantize(x: Tensor) -> list[Tensor]:
    scale, zero = dynamic_range(x)
    return [_quantised(x, scale, zero, torch.uint8), scale.double(), zero]


def _matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    if a.is_floating_point() or b.is_floating_point():
        raise NotImplementedError("it covers only integer operands")
    return _quantised(integer_product(a, b, a_zero, b_zero, a_scale) * b_scale, scale, zero, zero.dtype)


def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Tensor:
    sums = integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    real = (sums if c is None else sums + c) * (alpha * a_scale * b_scale)
    return real if scale is None else _quantised(real, scale, zero, a.dtype)


def _conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    operands = centred(x, x_zero), centred(w, _along(w_zero, w, 0)), None if bias is None else bias.double()
    sums = conv(*operands, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads)
    return _quantised(sums * x_scale * _along(w_scale, sums, 1), scale, zero, zero.dtype)


def _binary(function: Function) -> Function:
    def oracle(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _quantised(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)

    return oracle


def _sigmoid(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _quantised(_real(x, x_scale, x_zero).sigmoid(), scale, zero, x.dtype)


def _leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *, alpha: float
) -> Tensor:
    return _quantised(functional.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x.dtype)


def _softmax(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor, *, axis: int, opset: int
) -> Tensor:
    return _quantised(
        along_axis(torch.softmax)(_real(x, x_scale, x_zero), axis=axis, opset=opset), scale, zero, x.dtype
    )


def _global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int
) -> Tensor:
    spatial = range(1, x.dim() - 1) if channels_last else range(2, x.dim())
    return _quantised(_real(x, x_scale, x_zero).mean(list(spatial), keepdim=True), scale, zero, x.dtype)


def _average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int,
    count_include_pad: int,
    channels_last: int,
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    channels = -1 if channels_last else 1
    means = average_pool(
        _real(x, x_scale, x_zero).movedim(channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        strides=strides,
        pads=pads,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    return _quantised(means.movedim(1, channels).contiguous(), scale, zero, x.dtype)


def _concat(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    """Each tensor among the `parts` is followed by its scale and its zero point."""
    return _quantised(torch.cat(list(map(_real, parts[::3], parts[1::3], parts[2::3])), axis), scale, zero, zero.dtype)


ORACLES: dict[str, Function] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "com.microsoft.QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": _binary(torch.add),
    "com.microsoft.QLinearMul": _binary(torch.mul),
    "com.microsoft.QLinearSigmoid": _sigmoid,
    "com.microsoft.QLinearLeakyRelu": _leaky_relu,
    "com.microsoft.QLinearSoftmax": _softmax,
    "com.microsoft.QLinearGlobalAveragePool": _global_average_pool,
    "com.microsoft.QLinearAveragePool": _average_pool,
    "com.microsoft.QLinearConcat": _concat,
}
