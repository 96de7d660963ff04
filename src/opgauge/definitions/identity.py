"""Recognises a definition's reference when a kernel calls it."""

import inspect
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from opgauge.ops.aten.aliases import aliases_of


class Identity:
    """What gives a reference away: the operator that it is, or else its code.

    A kernel imports its own copy of the definition's file, so the code is compared by its name and its content. The
    same steps under another name are the kernel's own work. So is a module of the same class with other parts.
    """

    def __init__(self, reference: Callable[..., Any]) -> None:
        function: Any = reference.forward if isinstance(reference, torch.nn.Module) else reference
        while isinstance(function, partial):
            function = function.func
        self.dispatcher_names = _dispatcher_names(function)
        code = getattr(inspect.unwrap(getattr(function, "_init_fn", function)), "__code__", None)
        self._name: str | None = code.co_qualname if code else None
        self._content = _content(code) if code else None
        self._parts = _parts(reference)

    def is_running_in(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_qualname != self._name or _content(code) != self._content:
            return False
        return not self._parts or _parts(frame.f_locals.get(code.co_varnames[0])) == self._parts


def _parts(module: object) -> list[object]:
    """What each of a module's submodules runs."""
    parts = list(module.modules())[1:] if isinstance(module, torch.nn.Module) else []
    return [(code := getattr(each.forward, "__code__", None)) and (code.co_qualname, code.co_code) for each in parts]


def _content(code: CodeType) -> tuple[object, ...]:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    # Two lambdas have one name, and may well have the same steps.
    return code.co_code, code.co_names, constants, code.co_name == "<lambda>" and list(code.co_positions())


def _dispatcher_names(function: Any) -> frozenset[str]:
    function = getattr(function, "_opoverload", function)
    if isinstance(function, torch._ops.OpOverload):
        name = function._schema.name
    elif isinstance(function, torch._ops.OpOverloadPacket):
        name = function._qualified_op_name
    elif inspect.isbuiltin(function) and hasattr(torch.ops.aten, function.__name__):
        name = f"aten::{function.__name__}"
    else:
        return frozenset()
    return aliases_of(name) if name.startswith("aten::") else frozenset({name})
