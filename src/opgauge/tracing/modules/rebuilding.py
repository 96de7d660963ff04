"""This module runs a definition's text before it is written, to find what its constructor leaves undone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.ops.dispatch import storage_id
from opgauge.tracing.modules.source import bracketed, is_name
from opgauge.tracing.modules.state import State, Unwritable

_MODULE = "opgauge_traced_definition"


def finishing_lines(text: str, wanted: State, cast: torch.dtype | None) -> list[str]:
    """The statements that bring the `reference` of this text to the state that was recorded."""
    with _Blanks() as blanks, _executed(text) as file:
        built: nn.Module = file.reference
    found = State.of(built)
    if differing := [name for name in found.form | wanted.form if found.form.get(name) != wanted.form.get(name)]:
        raise Unwritable(f"its `{differing[0]}` was changed after it was constructed")
    lines = [f"reference.{'train' if (is_training := wanted.settings['', 'training']) else 'eval'}()"]
    lines += _drawing([name for name, each in built.named_parameters() if blanks.holds(each)])
    lines += _converting(found, wanted, cast)
    for name in (name for name, _ in built.named_parameters() if (name in found.frozen) != (name in wanted.frozen)):
        lines.append(f"reference.get_parameter({name!r}).requires_grad_({name not in wanted.frozen})")
    settings = State.of(built.train(is_training)).settings
    for (path, name), value in wanted.settings.items():
        if (path, name) not in settings or repr(settings[path, name]) != repr(value):
            part = f"reference.get_submodule({path!r})" if path else "reference"
            text = f"float('{value}')" if type(value) is float and value - value else repr(value)
            lines.append(f"{part}.{name} = {text}" if is_name(name) else f"setattr({part}, {name!r}, {text})")
    return lines


def require_runnable(text: str) -> None:
    """Calls the reference on each case, on the meta device. Code that needs real values gets the benefit of doubt."""
    with _executed(text) as file, torch.device("meta"):
        try:
            for case in file.cases():
                has_keywords = [type(each) for each in case] == [tuple, dict]
                args, kwargs = case if has_keywords else (case, {})
                file.reference(*args, **kwargs)
        except Exception as error:
            if not (isinstance(error, NotImplementedError) or "meta" in str(error).lower()):
                raise Unwritable(f"by itself, it raises {type(error).__name__}: {error}") from None


def _drawing(names: list[str]) -> list[str]:
    loop = f"for name in {bracketed('[', list(map(repr, names)), ']')}:"
    body = "    torch.nn.init.normal_(reference.get_parameter(name), std=0.02)"
    return ["# Its constructor leaves these without values.", loop, body] if names else []


def _converting(found: State, wanted: State, cast: torch.dtype | None) -> list[str]:
    dtypes = {name: cast if cast and each is torch.float32 else each for name, each in wanted.dtypes.items()}
    changed = {name: each for name, each in dtypes.items() if each is not found.dtypes[name]}
    if changed and len(floats := {each for each in dtypes.values() if each.is_floating_point}) == 1:
        return [f"reference.to({floats.pop()})"]
    lines = ["tensors = dict(reference.named_parameters()) | dict(reference.named_buffers())"] if changed else []
    return lines + [f"tensors[{name!r}].data = tensors[{name!r}].data.to({each})" for name, each in changed.items()]


@contextmanager
def _executed(text: str) -> Iterator[Any]:
    """On the meta device, unless a constructor reads values. A dataclass needs its module to be registered."""
    file = sys.modules[_MODULE] = ModuleType(_MODULE)
    try:
        with redirect_stdout(sys.stderr):
            with suppress(Exception), torch.device("meta"):
                exec(compile(text, _MODULE, "exec"), vars(file))
            try:
                if not hasattr(file, "reference"):
                    exec(compile(text, _MODULE, "exec"), vars(file))
            except Exception as error:
                raise Unwritable(f"building it again raises {type(error).__name__}: {error}") from None
            yield file
    finally:
        del sys.modules[_MODULE]


class _Blanks(TorchDispatchMode):
    """A dispatch mode that finds the tensors which are empty, or matrices of zeros, and are never written to.

    A transformers model fills such weights itself, after it has constructed its modules.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: dict[int, Tensor] = {}

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and storage_id(tensor) in self._storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func._schema.name.removeprefix("aten::")
        if name.startswith("empty") or (name == "zeros" and result.dim() > 1):
            self._storages[storage_id(result)] = result
        elif func._schema.is_mutable and isinstance(result, Tensor):
            self._storages.pop(storage_id(result), None)
        return result
