"""Oracles of activations, and of the softmax family."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.operator import Function

# Before this opset, the softmax family took everything from `axis` on as one row.
SINGLE_AXIS_OPSET = 13


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a vector along the last dimension. Broadcasting would accept one that the operators refuse."""
    return x if bias is None else x + bias.view(x.shape[-1])


def fused_activation(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    """Applies the activation that FusedConv or FusedGemm names."""
    match name, parameters:
        case "", _:
            return x
        case "Relu" | "Sigmoid" | "Tanh" | "Softplus" | "Softsign", _:
            activated: Tensor = getattr(functional, name.lower())(x)
            return activated
        case "LeakyRelu", [slope, *_]:
            return functional.leaky_relu(x, slope)
        case "Clip", [low, high]:
            return x.clamp(low, high)
        case "HardSigmoid", [slope, offset]:
            return (x * slope + offset).clamp(0, 1)
    raise NotImplementedError(f"it does not cover the activation {name} with the parameters {list(parameters)}")


def along_axis(function: Callable[[Tensor, int], Tensor]) -> Function:
    def oracle(x: Tensor, *, axis: int, opset: int) -> Tensor:
        return function(x, axis) if opset >= SINGLE_AXIS_OPSET else function(x.flatten(axis), -1).view(x.shape)

    return oracle


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x.clone()


def _bias_softmax(data: Tensor, bias: Tensor, *, axis: int, is_inner_broadcast: int) -> Tensor:
    width = math.prod(data.shape[axis:])
    rows, biases = data.reshape(-1, width), bias.reshape(-1, width)
    copies = len(rows) // len(biases)
    added = biases.repeat_interleave(copies, 0) if is_inner_broadcast else biases.repeat(copies, 1)
    return (rows + added).softmax(-1).view(data.shape)


def _bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = torch.unflatten(add_bias(x, bias), -1, (2, -1)).unbind(-2)
    return values * functional.gelu(gates)


def _quick_gelu(x: Tensor, *, alpha: float) -> Tensor:
    return x * (alpha * x).sigmoid()


ORACLES: dict[str, Function] = {
    "Softmax": along_axis(torch.softmax),
    "LogSoftmax": along_axis(torch.log_softmax),
    "Hardmax": along_axis(_hardmax),
    "Softsign": lambda x: x / (1 + x.abs()),
    "com.microsoft.Gelu": lambda x: functional.gelu(x),
    "com.microsoft.BiasGelu": lambda x, bias: functional.gelu(add_bias(x, bias)),
    "com.microsoft.FastGelu": lambda x, bias=None: functional.gelu(add_bias(x, bias), approximate="tanh"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.BiasSoftmax": _bias_softmax,
    "com.microsoft.BiasAdd": lambda x, bias, skip: add_bias(x, bias) + skip.view(x.shape),
}
