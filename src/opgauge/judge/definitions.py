"""Keeps the definition that a worker is judging loaded from one job to the next."""

import tempfile
from pathlib import Path

from opgauge.definitions.loading import load_definition
from opgauge.definitions.operators import Defined
from opgauge.ops.operator import TORCH_DEVICES
from opgauge.records.definition import Definition
from opgauge.records.errors import Unjudgeable
from opgauge.runtimes.runtime import Runtime


class Definitions:
    """The latest definition, whose files are written under `scratch`. A module's copies are too large to keep more."""

    def __init__(self, runtime: Runtime, scratch: Path | None = None) -> None:
        self._runtime, self._scratch = runtime, scratch
        self._latest: Defined | None = None

    def get(self, definition: Definition) -> Defined:
        if self._runtime.name not in TORCH_DEVICES:
            raise Unjudgeable(f"a definition runs on {' or '.join(TORCH_DEVICES)}, not on {self._runtime.name}")
        if self._latest is None or self._latest.loaded.definition.digest != definition.digest:
            if self._scratch is None:
                self._temporary = tempfile.TemporaryDirectory(prefix="opgauge-")
                self._scratch = Path(self._temporary.name)
            self._latest = None
            self._latest = Defined(load_definition(definition, self._scratch), self._runtime.device)
        return self._latest
