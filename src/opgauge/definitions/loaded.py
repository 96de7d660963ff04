"""What the loader of every form of definition gives."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import torch

from opgauge.records.arguments import TensorSpec
from opgauge.records.definition import Definition
from opgauge.records.errors import BrokenDefinition, Unjudgeable
from opgauge.records.text import ends_of, valid_text
from opgauge.runtimes.backend_flags import BackendFlags

MESSAGE_CHARACTERS = 1000
# KernelBench sets this seed before it builds each module, and so a solution's parameters equal the task's.
SEED = 42


@dataclass(frozen=True)
class Example:
    """One case's arguments as its author gives them. `calls` holds the number of such calls in each model."""

    positional: tuple[Any, ...]
    keyword: Mapping[str, Any] = field(default_factory=dict)
    calls: Mapping[str, int] | None = None
    name: str | None = None
    # The number of such calls, where no model is named.
    count: int = 1


class LoadedDefinition(ABC):
    """A definition whose code is in this process. `folder` is where its snapshot is written, if it has files."""

    # Whether a kernel may rely on the cases' dtypes and on contiguous inputs, as the benchmark suites let it.
    fixes_layout = False
    # Whether it may rely on the cases' sizes and other arguments too, so that only values are varied.
    fixes_sizes = False
    # Whether a kernel's module is given the reference's parameters where its own differ.
    lends_weights = True
    # Whether a kernel must update a module's buffers as the reference does.
    judges_buffers = True

    def __init__(self, definition: Definition, folder: Path) -> None:
        self.definition, self.folder = definition, folder
        # The arguments that a kernel may overwrite.
        self.scratch: frozenset[str] = frozenset()
        # Its Python file, which a kernel may import by the file's name.
        self.module: ModuleType | None = None
        # Names that a kernel's file may use without defining them.
        self.shared_names: Mapping[str, Any] = {}
        # The modules and classes of its code, which no kernel may change.
        self.namespaces: list[object] = []
        self._flags = BackendFlags()

    @abstractmethod
    def reference(self) -> Callable[..., Any]:
        """The function, operator or module that defines the right answer. A module may be built anew for each call."""

    @abstractmethod
    def examples(self) -> Iterator[Callable[[], Example]]:
        """For each case, a function that draws its arguments. The caller seeds PyTorch and sets the default device."""

    def draw(self, position: int, seed: Callable[[int], None], *, skips_ahead: bool) -> Example:
        """One case's arguments. With `skips_ahead`, a form may spare itself the work of the earlier cases."""
        for at, make in enumerate(self.examples()):
            if at == position:
                seed(at)
                return make()
        raise BrokenDefinition(f"{self.path}: it has fewer cases than when they were listed")

    def built_like_reference(self, kind: type[torch.nn.Module]) -> torch.nn.Module:
        """An instance of a kernel's module class."""
        torch.manual_seed(SEED)
        return kind()

    def require_allowed(self, position: int, shapes: Mapping[str, tuple[int, ...]]) -> None:  # noqa: B027
        """Raises Unjudgeable if the definition rules out these shapes, which are given by the tensors' labels."""

    def source(self) -> str:
        """The text that tells a kernel's author what to compute."""
        snapshot = self.definition.snapshot
        return dict(snapshot.files)[snapshot.entry].decode(errors="replace") if snapshot and snapshot.origin else ""

    def declared_outputs(self, position: int, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, TensorSpec]:
        """The outputs for inputs of these shapes, by name, if the definition states them."""
        return {}

    @property
    def path(self) -> str:
        snapshot = self.definition.snapshot
        return str(PurePath(snapshot.origin, snapshot.entry)) if snapshot and snapshot.origin else "the reference"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds its import and its drawing of cases. What it sets in PyTorch does not reach the judge."""
        try:
            with self._flags.applied():
                yield
        except (Unjudgeable, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise self.broken(error) from error

    def broken(self, error: BaseException) -> BrokenDefinition:
        """Says where in the user's own files the error came from."""
        frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
        frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        cause = error.msg if isinstance(error, SyntaxError) else ends_of(str(error).strip(), MESSAGE_CHARACTERS)
        places = (place for file, line in reversed(frames) if (place := self._place(file, line)))
        return BrokenDefinition(valid_text(f"{next(places, self.path)}: {type(error).__name__}: {cause}"))

    def _place(self, file: str, line: int | None) -> str | None:
        snapshot = self.definition.snapshot
        if snapshot is None or not PurePath(file).is_relative_to(self.folder):
            return None
        return f"{PurePath(snapshot.origin, PurePath(file).relative_to(self.folder))}, line {line}"
