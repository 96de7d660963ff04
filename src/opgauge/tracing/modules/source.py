"""This module writes Python expressions for values, and keeps the imports and the code that they need."""

import __future__

import argparse
import dataclasses
import enum
import functools
import inspect
import keyword
import math
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from opgauge.tracing.modules.constructions import Constructions
from opgauge.tracing.modules.state import Unwritable, is_config
from opgauge.tracing.modules.tensors import STRIDED, drawn

WIDTH = 100
# A definition's file gives these names a meaning of its own.
_RESERVED = ("reference", "cases", "calls", "scratch", "strided")
_NOT_SETTINGS = ("model_type", "transformers_version", "architectures")


class Source:
    """The top of the file of `module`'s definition. Every value goes through `repr`, so text never becomes code.

    Code from a file for which `is_importable` is false, such as the traced script, is copied in with all that it uses.
    Under autocast, `cast` is the dtype that float32 tensors get.
    """

    def __init__(
        self,
        module: nn.Module,
        constructions: Constructions,
        is_importable: Callable[[str], bool],
        cast: torch.dtype | None,
    ) -> None:
        self._module, self._constructions, self._is_importable, self.cast = module, constructions, is_importable, cast
        self._imports, self._blocks = {"import torch"}, list[str]()
        self._bound: dict[str, object] = dict.fromkeys(_RESERVED, self) | {"torch": torch}

    def __str__(self) -> str:
        imports = sorted(self._imports, key=lambda line: ("__future__" not in line, line.startswith("from"), line))
        return "\n\n\n".join(["\n".join(imports), *self._blocks])

    def value(self, value: Any, name: str) -> str:
        """`name` is that of the argument which holds it."""
        if value is None or type(value) in (bool, int, str, bytes) or isinstance(value, torch.dtype):
            return repr(value)
        match value:
            case enum.Enum():
                return f"{self._named(type(value))}[{value.name!r}]"
            case float():
                return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
            case Tensor():
                return self._tensor(value, name)
            case nn.Module():
                construction = self._constructions.of(value)
                return self._call(type(value), construction.positional, construction.keyword)
            case tuple() if hasattr(value, "_fields"):
                return self._call(type(value), value, {})
            case tuple():
                return as_tuple([self.value(each, name) for each in value])
            case list():
                return bracketed("[", [self.value(each, name) for each in value], "]")
            case dict():
                pairs = [f"{self.value(key, name)}: {self.value(each, str(key))}" for key, each in value.items()]
                text = bracketed("{", pairs, "}")
                return text if type(value) is dict else f"{self._named(type(value))}({text})"
            case slice():
                return f"slice{self.value((value.start, value.stop, value.step), name)}"
            case functools.partial():
                return self._call(functools.partial, (value.func, *value.args), value.keywords)
            case argparse.Namespace() | SimpleNamespace():
                return self._call(type(value), (), vars(value))
        if isinstance(value, type) or inspect.isroutine(value):
            return self._named(value)
        if dataclasses.is_dataclass(value) and not is_config(value):
            fields = (each.name for each in dataclasses.fields(value) if each.init)
            return self._call(type(value), (), {each: getattr(value, each) for each in fields})
        if is_config(value):
            return self._config(value)
        raise Unwritable(f"`{name}` holds a {type(value).__name__}, which cannot be written as Python")

    def _tensor(self, tensor: Tensor, name: str) -> str:
        dtype = self.cast if self.cast and tensor.dtype is torch.float32 else tensor.dtype
        text = drawn(tensor, name, self._module, dtype)
        if text.startswith("strided(") and STRIDED not in self._blocks:
            self._blocks.insert(0, STRIDED)
        return text

    def _call(self, function: Any, positional: Iterable[Any], named: Mapping[str, Any]) -> str:
        items = [self.value(each, function.__name__) for each in positional]
        for name, each in named.items():
            text = self.value(each, name)
            items.append(f"{name}={text}" if is_name(name) else f"**{{{name!r}: {text}}}")
        return bracketed(f"{self._named(function)}(", items, ")")

    def _config(self, config: Any) -> str:
        settings = {name: each for name, each in config.to_diff_dict().items() if name not in _NOT_SETTINGS}
        for name in ("attn_implementation", "experts_implementation"):
            settings |= {name: chosen} if (chosen := getattr(config, f"_{name}", None)) else {}
        return self._call(type(config), (), settings)

    def _named(self, thing: Any) -> str:
        """For a class or a function."""
        name, home = thing.__name__, getattr(thing, "__module__", None) or ""
        for public in (torch, nn, nn.functional):
            if is_name(name) and getattr(public, name, None) is thing:
                return f"{public.__name__}.{name}"
        if not is_name(name) or inspect.ismethod(thing):
            raise Unwritable("it is given a lambda or a bound method, which has no name to import")
        if not self._is_importable(home):
            self._copy(thing)
        elif getattr(sys.modules.get(home), name, None) is not thing:
            raise Unwritable(f"{home}.{thing.__qualname__} cannot be imported")
        elif self._bind(name, thing):
            self._imports.add(f"from {home} import {name}")
        return str(name)

    def _copy(self, thing: Any) -> None:
        if not self._bind(thing.__name__, thing):
            return
        try:
            text = textwrap.dedent(inspect.getsource(thing)).rstrip()
            used = list(dict.fromkeys(_global_names(symtable.symtable(text, "source", "exec"))))
        except (OSError, TypeError, SyntaxError):
            raise Unwritable(f"the source of {thing.__name__} cannot be read") from None
        known = vars(sys.modules[thing.__module__]) | _enclosed(thing)
        if known.get("annotations") is __future__.annotations:
            self._imports.add("from __future__ import annotations")
        for name in (each for each in used if each in known and not each.startswith("__")):
            self._define(name, known[name])
        self._blocks.append(text)

    def _define(self, name: str, value: Any) -> None:
        """Gives a name that copied code uses the value which it has now."""
        if isinstance(value, ModuleType):
            if not self._is_importable(value.__name__):
                raise Unwritable(f"its code uses the module `{name}`, which is not installed; import names from it")
            if self._bind(name, value):
                self._imports.add(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif getattr(value, "__module__", None) == "typing" and getattr(sys.modules["typing"], name, None) is value:
            self._imports.add(f"from typing import {name}")
        elif self._bound.get(name, self) is not value:
            if isinstance(value, Tensor | nn.Module):
                raise Unwritable(f"its code uses the global `{name}`, which the judge could not move to a device")
            if (text := self.value(value, name)) != name and self._bind(name, value):
                self._blocks.append(f"{name} = {text}")

    def _bind(self, name: str, value: object) -> bool:
        """Whether the name is new."""
        is_new = name not in self._bound
        if self._bound.setdefault(name, value) is not value:
            raise Unwritable(f"the name `{name}` would have two meanings in its file")
        return is_new


def bracketed(opening: str, items: list[str], closing: str) -> str:
    """On one line if that is short, and otherwise with a line for each item."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= WIDTH and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{each},", "    ") for each in items), closing])


def as_tuple(items: list[str]) -> str:
    text = bracketed("(", items, ")")
    return f"{text[:-1]},)" if len(items) == 1 and "\n" not in text else text


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    # The body of a class reads a global in `width = width`.
    is_function = isinstance(table, symtable.Function)
    symbols = (each for each in table.get_symbols() if each.is_referenced())
    yield from (each.get_name() for each in symbols if each.is_global() or not (is_function or each.is_free()))
    for child in table.get_children():
        yield from _global_names(child)


def _enclosed(thing: Any) -> dict[str, Any]:
    """The variables that a class or a function takes from the function in which it is defined."""
    functions = filter(inspect.isfunction, vars(thing).values() if isinstance(thing, type) else [thing])
    return {name: value for each in functions for name, value in inspect.getclosurevars(each).nonlocals.items()}
