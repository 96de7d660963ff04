"""Loads a definition that is a Python file with `reference` and `cases`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from opgauge.definitions.draws import seeds_kept
from opgauge.definitions.loaded import SEED, Example, LoadedDefinition
from opgauge.definitions.skipping import Skipping
from opgauge.kernels.loaders.private_imports import PrivateImports
from opgauge.kernels.snapshot import write_files
from opgauge.records.definition import Definition
from opgauge.records.errors import BrokenDefinition


class ImportedDefinition(LoadedDefinition):
    """A definition whose entry is a Python module, imported from its snapshot as a kernel is."""

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        assert definition.snapshot is not None
        write_files(definition.snapshot.files, folder)
        imports = PrivateImports(folder, folder / definition.snapshot.entry, PurePath(self.path).parent.parent)
        with seeds_kept(), self.running():
            torch.manual_seed(SEED)
            self.module = imports.run_entry()
        own = imports.modules()
        classes = (each for module in own for each in vars(module).values() if isinstance(each, type))
        self.namespaces = [*own, *{each for each in classes if each.__module__ in {module.__name__ for module in own}}]

    def _callable(self, name: str) -> Any:
        if not callable(found := getattr(self.module, name, None)):
            raise BrokenDefinition(f"{self.path}: `{name}` must be callable, but it is {type(found).__name__}")
        return found


class PythonDefinition(ImportedDefinition):
    """Besides `reference` and `cases`, the file may set `calls` and `scratch`."""

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        self._reference, self._cases = self._callable("reference"), self._callable("cases")
        self._calls = self._setting("calls", "a list with a dict of models' calls for each case", _is_calls)
        self.scratch = frozenset(self._setting("scratch", "a tuple of arguments' names", _is_name))
        self._skipping = Skipping()

    def reference(self) -> Callable[..., Any]:
        is_module_class = isinstance(self._reference, type) and issubclass(self._reference, torch.nn.Module)
        return self.built_like_reference(self._reference) if is_module_class else self._reference

    def examples(self) -> Iterator[Callable[[], Example]]:
        for given, calls in zip(self._cases(), itertools.chain(self._calls, itertools.repeat(None)), strict=False):
            yield lambda given=given, calls=calls: _example(given, calls)  # type: ignore[misc]

    def draw(self, position: int, seed: Callable[[int], None], *, skips_ahead: bool) -> Example:
        """A generator cannot start in the middle, but it can run up to there on tensors that have no memory."""
        seed(0)
        cases = self.examples()
        if skips_ahead and position:
            with torch.device("meta"), self._skipping:
                next(itertools.islice(cases, position - 1, None), None)
            seed(position)
        if (make := next(itertools.islice(cases, 0 if skips_ahead else position, None), None)) is None:
            raise BrokenDefinition(f"{self.path}: `cases` yields fewer cases than when they were listed")
        return make()

    def _setting(self, name: str, wanted: str, is_item: Callable[[object], bool]) -> list[Any]:
        """A file may use the name for something else altogether, such as a function or a counter."""
        found = getattr(self.module, name, ())
        found = [found] if isinstance(found, str) else list(found) if isinstance(found, list | tuple) else []
        if not all(map(is_item, found)):
            raise BrokenDefinition(f"{self.path}: `{name}` must be {wanted}")
        return found


def _is_name(item: object) -> bool:
    return isinstance(item, str)


def _is_calls(item: object) -> bool:
    return isinstance(item, dict) and all(isinstance(k, str) and type(n) is int and n >= 0 for k, n in item.items())


def _example(given: Any, calls: Mapping[str, int] | None) -> Example:
    match given:
        case [tuple() as positional, dict() as keyword]:
            return Example(positional, keyword, calls)
        case tuple() | list():
            return Example(tuple(given), {}, calls)
        case dict():
            return Example((), given, calls)
        case torch.Tensor():
            return Example((given,), {}, calls)
    raise TypeError(f"`cases` must yield a tuple of arguments for each case, not {type(given).__name__}")
