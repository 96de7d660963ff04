"""Tells whether a live call is one of a run's cases."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opgauge.ops.dispatch import named_arguments
from opgauge.records.arguments import Constant, Dtype, TensorSpec

CallKey = tuple[Any, ...]


def call_key(function: Any, positional: Sequence[Any], keyword: Mapping[str, Any]) -> CallKey:
    """Equal for a case's arguments and for a real call with them, however either spells its defaults."""
    named = named_arguments(function, positional, keyword)
    return tuple(_as_received(named[each.name], str(each.type)) for each in function._schema.arguments)


def quick_key(positional: Sequence[Any], keyword: Mapping[str, Any]) -> Any:
    """Cheap enough for every call. Calls with one quick key have one call key."""
    return _quick((positional, tuple(keyword.items())) if keyword else positional)


def _quick(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cpu
    return tuple([_quick(each) for each in value]) if isinstance(value, list | tuple) else (type(value), value)


def _as_received(value: Any, declared: str) -> Any:
    """Python holds 2, 2.0 and True equal, but where a parameter takes any number they promote differently."""
    if isinstance(value, list | tuple):
        return tuple(_as_received(each, declared) for each in value)
    keeps_type = isinstance(value, int | float | complex) and ("number" in declared or "Tensor" in declared)
    return (type(value), value) if keeps_type else _canonical(value)


def _canonical(value: Any) -> Any:
    match value:
        case TensorSpec():
            return _tensor(value.shape, value.strides, value.dtype.torch_name)
        case torch.Tensor():
            return _tensor(value.shape, value.stride(), _canonical(value.dtype))
        case Dtype():
            return value.torch_name
        case Constant():
            return value.name
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(value).removeprefix("torch.")
        case torch.device():
            return value.type
        case "cuda:0" | "torch.device('cuda')":
            return "cuda"
        case "torch.device('cpu')":
            return "cpu"
    return value


def _tensor(shape: Sequence[int], strides: Sequence[int], dtype: str) -> CallKey:
    """The stride of a dimension that has one element says nothing."""
    return tuple(shape), tuple(step for size, step in zip(shape, strides, strict=True) if size > 1), dtype
