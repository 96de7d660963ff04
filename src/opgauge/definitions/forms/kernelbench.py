"""Loads a KernelBench task: a module class `Model`, with `get_init_inputs` and `get_inputs`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from opgauge.definitions.forms.python import ImportedDefinition
from opgauge.definitions.loaded import SEED, Example
from opgauge.records.definition import Definition


class KernelBenchTask(ImportedDefinition):
    """A task has one case, whose sizes a solution may rely on. Its module stays in training mode."""

    fixes_layout = fixes_sizes = True
    lends_weights = judges_buffers = False

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        self._kind, self._init_inputs, self._inputs = map(self._callable, ("Model", "get_init_inputs", "get_inputs"))
        self.shared_names = {name: value for name, value in vars(self.module).items() if not name.startswith("__")}

    def reference(self) -> Callable[..., Any]:
        return self.built_like_reference(self._kind)

    def examples(self) -> Iterator[Callable[[], Example]]:
        yield lambda: Example(tuple(self._inputs()))

    def built_like_reference(self, kind: type[torch.nn.Module]) -> torch.nn.Module:
        torch.manual_seed(SEED)
        arguments = self._init_inputs()
        torch.manual_seed(SEED)
        return kind(*arguments)
