"""This module notes the arguments that each `nn.Module` is constructed with, which PyTorch does not keep."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

from torch import nn

from opgauge.tracing.modules.state import State, Unwritable


@dataclass(frozen=True)
class Construction:
    """The arguments that build a module again. Those that have their default values are left out."""

    positional: tuple[Any, ...]
    keyword: dict[str, Any]


class Constructions:
    """The construction of each module that was built inside `noting`."""

    def __init__(self) -> None:
        # By the module's id. Holding the module keeps another from getting that id.
        self._noted: dict[int, tuple[nn.Module, Construction]] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        initialise = nn.Module.__init__

        def noted(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            initialise(module, *args, **kwargs)
            if (found := _construction(module, inspect.currentframe())) is not None:
                self._noted[id(module)] = module, found

        with mock.patch.object(nn.Module, "__init__", noted):
            yield

    def of(self, module: nn.Module) -> Construction:
        """A copy, as each layer of `nn.TransformerEncoder` is, has the construction of a module of the same form."""
        if id(module) in self._noted:
            return self._noted[id(module)][1]
        form = State.of(module).form
        for other, construction in self._noted.values():
            if type(other) is type(module) and State.of(other).form == form:
                return construction
        raise Unwritable(f"its {type(module).__name__} was loaded, not constructed, so its arguments are unknown")


def _construction(module: nn.Module, frame: FrameType | None) -> Construction | None:
    """Reads the arguments from the frame of the class's own `__init__`, which is among the callers."""
    owner = next(each for each in type(module).__mro__ if "__init__" in vars(each))
    if owner is nn.Module:
        return Construction((), {})
    initialiser = inspect.unwrap(vars(owner)["__init__"])
    while frame is not None and frame.f_code is not getattr(initialiser, "__code__", None):
        frame = frame.f_back
    if frame is None:
        return None
    _, *parameters = inspect.signature(initialiser).parameters.values()
    has_rest = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    positional: list[Any] = []
    keyword: dict[str, Any] = {}
    for each in (each for each in parameters if each.name in frame.f_locals):
        value = frame.f_locals[each.name]
        if each.kind is each.VAR_POSITIONAL:
            positional += value
        elif each.kind is each.VAR_KEYWORD:
            keyword |= value
        elif each.kind is each.POSITIONAL_ONLY or (has_rest and each.kind is each.POSITIONAL_OR_KEYWORD):
            positional.append(value)
        elif not _is_default(value, each.default):
            keyword[each.name] = value
    # The judge chooses the device.
    keyword.pop("device", None)
    return Construction(tuple(positional), keyword)


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) in (int, float, str) and value == default)
