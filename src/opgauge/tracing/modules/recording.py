"""This module records the calls of the modules whose classes match, and merges those that are built alike."""

import inspect
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from opgauge.tracing.modules.constructions import Constructions
from opgauge.tracing.modules.source import Source, as_tuple
from opgauge.tracing.modules.state import State, Unwritable, outline


@dataclass
class Call:
    """One distinct call. `arguments` is the expression for them, and `forward_only` is the same without gradients."""

    arguments: str
    forward_only: str
    count: int = 0


@dataclass
class Recorded:
    """Modules of one class that are built alike, with their calls. `place` is the first one's path in the model."""

    kind: str
    place: str
    state: State
    source: Source
    construction: str
    # By the outline of their arguments.
    calls: dict[Hashable, Call] = field(default_factory=dict)


class ModuleRecording:
    """The modules whose class's name holds one of `patterns`, in either case.

    The model must be built inside `constructions.noting()`, and run inside `watching()`.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [each.lower() for each in patterns]
        self.constructions = Constructions()
        self.recorded: dict[Hashable, Recorded] = {}
        # The name of every class that was called, whether it matches or not.
        self.called: set[str] = set()
        # The calls that cannot be written, by their class's name and the cause.
        self.left_out: Counter[tuple[str, str]] = Counter()
        self._keys: dict[Hashable, tuple[nn.Module, Hashable]] = {}
        self._callers: list[nn.Module] = []
        # A worker has neither the current folder on its path, nor what a script adds to it.
        self._path = [each for each in sys.path if Path(each).absolute() != Path.cwd()]

    @property
    def unmatched(self) -> list[str]:
        return [each for each in self._patterns if not any(each in name.lower() for name in self.called)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """PyTorch's global hooks do not see keyword arguments before the call, which may write to them."""
        call = nn.Module.__call__

        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            noted = self._noted(module, args, kwargs)
            self._callers.append(module)
            try:
                result = call(module, *args, **kwargs)
            finally:
                self._callers.pop()
            if noted and not any(getattr(each, "requires_grad", False) for each in tree_leaves(result)):
                noted.arguments = noted.forward_only
            return result

        with mock.patch.object(nn.Module, "__call__", watched):
            yield

    def _noted(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        self.called.add(name := type(module).__name__)
        if not any(each in name.lower() for each in self._patterns):
            return None
        try:
            recorded, key = self._recorded(module), outline((args, kwargs))
            if key not in recorded.calls:
                with torch.no_grad():
                    forward_only = _arguments(recorded.source, module, args, kwargs)
                recorded.calls[key] = Call(_arguments(recorded.source, module, args, kwargs), forward_only)
        except Exception as error:
            # A model can hold anything, and one odd value must not end its run.
            cause = str(error) if isinstance(error, Unwritable) else f"{type(error).__name__}: {error}"
            self.left_out[name, cause] += 1
            return None
        recorded.calls[key].count += 1
        return recorded.calls[key]

    def _recorded(self, module: nn.Module) -> Recorded:
        cast = next((torch.get_autocast_dtype(on) for on in ("cuda", "cpu") if torch.is_autocast_enabled(on)), None)
        # A module is described once, unless it is converted or frozen between two calls.
        instance = id(module), module.training, cast, *((e.dtype, e.requires_grad) for e in module.parameters())
        if instance not in self._keys:
            if any("forward" in vars(part) for part in module.modules()):
                raise Unwritable("its `forward` was replaced after it was constructed")
            state = State.of(module)
            key: Hashable = id(type(module)), state.key, cast
            if key not in self.recorded:
                source = Source(module, self.constructions, self._is_importable, cast)
                construction = source.value(module, "self")
                self.recorded[key] = Recorded(type(module).__name__, self._place(module), state, source, construction)
            self._keys[instance] = module, key
        return self.recorded[self._keys[instance][1]]

    def _place(self, module: nn.Module) -> str:
        names = (name for caller in self._callers for name, each in caller.named_modules() if each is module)
        return next(names, "")

    def _is_importable(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top == "__main__":
            return top != "__main__"
        # An editable installation may have a finder of its own.
        finders = (each.find_spec(top, None) for each in sys.meta_path if each is not PathFinder)
        return PathFinder.find_spec(top, self._path) is not None or any(finders)


def _arguments(source: Source, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    declared = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD] + ["args"] * len(args)
    text = as_tuple([source.value(each, name) for each, name in zip(args, names, strict=False)])
    # By themselves, a tuple and a dict would be mistaken for the two kinds of arguments.
    has_keywords = kwargs or [type(each) for each in args] == [tuple, dict]
    return as_tuple([text, source.value(kwargs, "kwargs")]) if has_keywords else text
