"""A key is a quick, hashable description of a call's arguments. It becomes argument text when the recording ends.

A tuple in a key starts with the kind of value that it stands for, as in `(list, 1, 2)`.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from opgauge.records.arguments import DTYPES, Arguments, Constant, Dtype, TensorSpec

_DTYPES: dict[torch.dtype, Dtype] = {getattr(torch, each.torch_name): each for each in DTYPES.values()}
_OWN_KEYS = frozenset({int, str, type(None), torch.layout, torch.memory_format, torch.device})


class UnsupportedArgument(Exception):
    """This is raised for an argument that a case cannot hold, such as a sparse tensor."""


def key_of(value: Any) -> Hashable:
    kind = type(value)
    if kind in _OWN_KEYS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, (list, tuple)):
        return list, *map(key_of, value)
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not value.is_nested and (dtype := value.dtype) in _DTYPES:
            return TensorSpec, value.shape, dtype, value.stride(), value.is_cuda
    elif kind is float:
        # As numbers, 1.0 would be the same key as 1, -0.0 as 0.0, and a NaN would never be found again.
        return float, repr(value)
    elif kind is bool:
        return bool, value
    elif kind is torch.dtype and value in _DTYPES:
        return value  # type: ignore[no-any-return]
    elif kind is torch.Generator:
        return None
    raise UnsupportedArgument


def arguments_of(calls: Sequence[tuple[Hashable, Hashable]]) -> Iterator[Arguments]:
    """The arguments of each call, from the keys of its positional arguments and of its keywords' items."""
    # The CPU is the device under test, unless the model ran on a GPU and the CPU was its host.
    cpu = "cpu" if any(_is_on_a_gpu(key) for call in calls for key in call) else "cuda"
    for positional, keyword in calls:
        yield Arguments(_value_of(positional, cpu), dict(_value_of(keyword, cpu) or ()))


def _is_on_a_gpu(key: Any) -> bool:
    return type(key) is tuple and (key[-1] if key[0] is TensorSpec else any(map(_is_on_a_gpu, key)))


def _value_of(key: Any, cpu: str) -> Any:
    match key:
        case (kind, *items) if kind is list:
            return [_value_of(each, cpu) for each in items]
        case (_, shape, dtype, stride, _):
            return TensorSpec(tuple(shape), _DTYPES[dtype], stride)
        case (kind, number):
            return kind(number)
        case torch.dtype():
            return _DTYPES[key]
        case torch.layout() | torch.memory_format():
            return Constant(str(key).removeprefix("torch."))
        case torch.device():
            return cpu if key.type == "cpu" else "cuda"
    return key
