"""This module records every ATen call that reaches PyTorch's dispatcher, in the forward and the backward pass."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.sources import source_of
from opgauge.cases.writing import write_case_file
from opgauge.records.arguments import DTYPES, Arguments, Constant, TensorSpec
from opgauge.records.case import Case

log = logging.getLogger(__name__)

# Autograd's and the tracer's own bookkeeping, which no kernel could stand for.
_BOOKKEEPING = frozenset(
    f"aten::{name}" for name in ("detach", "alias", "lift_fresh", "record_stream", "set_", "promote_types")
)
# Until the recording ends it is not known whether the CPU is the model's device, or its host.
_HOST = "torch.device('cpu')"


class _UnsupportedArgument(Exception):
    """This is raised for an argument that a case cannot hold, such as a sparse tensor."""


class Recording(TorchDispatchMode):
    """A context manager that records the ATen calls made inside it. `cases` and `save` work after it ends too."""

    def __init__(self, model: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._calls: Counter[tuple[str, str]] = Counter()
        self._uses_a_gpu = False
        self._source = ""
        # The calls of each operator that has an argument which a case cannot hold.
        self.left_out: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps the first dispatch from importing Dynamo, which takes seconds."""
        return False

    def __exit__(self, *ending: Any) -> None:
        super().__exit__(*ending)  # type: ignore[no-untyped-call]
        if self.left_out:
            counts = ", ".join(f"{op} ({count})" for op, count in self.left_out.most_common())
            log.warning("left out, since a case cannot hold their arguments: %s", counts)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or func._schema.name in _BOOKKEEPING:
            return func(*args, **kwargs)
        # The arguments are described before the call, which may change a shape.
        try:
            text = str(Arguments(self._described(args), {name: self._described(each) for name, each in kwargs.items()}))
        except _UnsupportedArgument:
            self.left_out[str(func)] += 1
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        self._calls[str(func), text] += 1
        return result

    @property
    def cases(self) -> list[Case]:
        collector, host = CaseCollector(), "'cpu'" if self._uses_a_gpu else "'cuda'"
        for (op, text), count in self._calls.items():
            collector.add(Row(op, op, text.replace(repr(_HOST), host), self._model, count), self._source)
        return collector.cases()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cases to a file, in the format that its suffix names."""
        write_case_file(self.cases, Path(path))
        self._source = source_of(Path(path))

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise _UnsupportedArgument
            self._uses_a_gpu |= value.device.type == "cuda"
            return TensorSpec(
                tuple(map(int, value.shape)), self._described(value.dtype), tuple(map(int, value.stride()))
            )
        name = str(value).removeprefix("torch.")
        match value:
            case list() | tuple():
                return [self._described(each) for each in value]
            case torch.dtype() if name in DTYPES:
                return DTYPES[name]
            case torch.layout() | torch.memory_format():
                return Constant(name)
            case torch.device():
                return _HOST if value.type == "cpu" else "cuda"
            case torch.Generator():
                return None
            case None | bool() | int() | float() | str():
                return value
        raise _UnsupportedArgument
