"""Loads the definition that `check` makes of a callable and its example arguments."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opgauge.definitions.loaded import Example, LoadedDefinition
from opgauge.kernels.loaders.pickled import unpickled
from opgauge.records.definition import Definition


class CallableDefinition(LoadedDefinition):
    """It has one case. Each draw of it has the same values, which the judge then shuffles."""

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        assert definition.snapshot is not None
        with self.running():
            (self._reference, positional, keyword), _ = unpickled(definition.snapshot)
        self._example = Example(positional, keyword)

    def reference(self) -> Callable[..., Any]:
        return self._reference  # type: ignore[no-any-return]

    def examples(self) -> Iterator[Callable[[], Example]]:
        yield lambda: self._example

    def _place(self, file: str, line: int | None) -> str | None:
        code = getattr(getattr(self, "_reference", None), "__code__", None)
        return f"{file}, line {line}" if code is not None and file == code.co_filename else None
