"""Runs the code of the cases that come before the wanted one, on tensors that have no memory.

That happens for every timed call. PyTorch works out a shape on the meta device in Python, in about 0.4 ms, so each
answer is remembered. Only shapes and dtypes matter, since those cases are thrown away.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MOST_REMEMBERED = 10_000
# These change only values. On the meta device, the first call of one would import torch._dynamo.
_FILLS = frozenset(getattr(torch.Tensor, name) for name in ("normal_", "uniform_", "random_", "requires_grad_"))
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.Size)


class _Unusual(Exception):
    """This is raised for an argument whose effect on a shape is not known from its description."""


class Skipping(TorchFunctionMode):
    """A mode for use inside `torch.device("meta")`. It keeps its answers from one use to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._answers: dict[object, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if func in _FILLS and args[0].is_meta:
                return args[0]
            try:
                key = func, _described(args), _described(list((kwargs or {}).items()))
            except _Unusual:
                key = None
            if (known := self._answers.get(key)) is not None:
                return known.detach()
        answer = func(*args, **kwargs or {})
        is_new_tensor = type(answer) is torch.Tensor and answer.is_meta and not any(answer is each for each in args)
        if key is not None and is_new_tensor and len(self._answers) < MOST_REMEMBERED:
            self._answers[key] = answer.detach()
        return answer


def _described(value: Any) -> object:
    if type(value) in _PLAIN:
        return type(value), value
    if type(value) in (tuple, list):
        return tuple(map(_described, value))
    if type(value) is torch.Tensor and value.is_meta and value.layout is torch.strided:
        return value.dtype, value.shape, value.stride()
    raise _Unusual
