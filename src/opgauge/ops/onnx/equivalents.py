"""PyTorch functions that compute the same as some ONNX operators do on floating-point inputs.

Where there is one, it is the baseline, and in float64 it is the oracle. ONNX's own reference is too slow for large
cases.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.node import Node
from opgauge.ops.operator import Function
from opgauge.records.arguments import Dtype

_FLOATS = (Dtype.f16, Dtype.bf16, Dtype.f32, Dtype.f64)
_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log MatMul Mul Neg Reciprocal Relu
    Round Sigmoid Sin Sinh Sqrt Sub Tan Tanh
"""


def _softmax(function: Function) -> Callable[[Node], Function | None]:
    # Before opset 13 it flattened its input at `axis`.
    return lambda node: (lambda x, axis=-1: function(x, axis)) if node.schema.since_version >= 13 else None


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=alpha, beta=beta)


def _layer_norm(node: Node) -> Function | None:
    x, *affine = (spec.shape for spec in node.inputs if spec is not None)
    shape, epsilon = x[node.attributes.get("axis", -1) :], (node.defaults | node.attributes)["epsilon"]
    # PyTorch cannot broadcast the scale, and the dtype of its statistics varies with the device.
    if any(each != shape for each in affine) or node.output_count > 1:
        return None
    return lambda x, scale, bias=None, **_: functional.layer_norm(x, shape, scale, bias, epsilon)


def _conv(node: Node) -> Function | None:
    assert node.inputs[0] is not None
    rank, given = len(node.inputs[0].shape) - 2, node.attributes
    pads = given.get("pads", [0] * 2 * rank)
    if given.get("auto_pad", "NOTSET") != "NOTSET" or pads[:rank] != pads[rank:] or not 1 <= rank <= 3:
        return None
    # Where the input has no channels, PyTorch's output has none either.
    if node.inputs[0].shape[1] == 0:
        return None
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[rank - 1]
    options = (given.get("strides", 1), pads[:rank], given.get("dilations", 1), given.get("group", 1))
    return lambda x, weight, bias=None, **_: convolve(x, weight, bias, *options)


def _always(function: Any) -> Callable[[Node], Function | None]:
    return lambda _: function


_EQUIVALENTS = {
    **{name: _always(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Gelu": _always(functional.gelu),
    "Gemm": lambda node: _gemm if all(spec and len(spec.shape) == 2 for spec in node.inputs[:2]) else None,
    "LayerNormalization": _layer_norm,
    "Conv": _conv,
}


def torch_equivalent(node: Node) -> Function | None:
    """Returns a PyTorch function that computes this node, or None if there is none for its attributes and dtypes."""
    if node.key not in _EQUIVALENTS or any(spec and spec.dtype not in _FLOATS for spec in node.inputs):
        return None
    # Until opset 7, broadcasting was asked for by an attribute, and meant something else.
    return None if "broadcast" in node.schema.attributes else _EQUIVALENTS[node.op_type](node)
