"""Carries a callable from the user's own process to a worker, and loads it as a kernel."""

import copy
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import torch

from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.ops.aten.aliases import STOCK_OVERLOADS
from opgauge.ops.operator import Function, Operator
from opgauge.records.kernel import Kernel, Snapshot

_PICKLE, _LIVE = "pickle", "live"
# The values that are judged in this process, by their snapshots' content.
_live: dict[bytes, Any] = {}


class NotPortable(Exception):
    """This is raised for a value that cannot be taken to another process."""


class PickledKernel(LoadedKernel):
    """A function or a module that was given to `check`."""

    def __init__(self, kernel: Kernel, scratch: Path) -> None:
        assert kernel.snapshot is not None
        self.entry, self.held = unpickled(kernel.snapshot)

    def function_for(self, operator: Operator) -> Function:
        return self.entry  # type: ignore[no-any-return]


def pickled(value: object, names: Mapping[int, str] | None = None) -> Snapshot:
    """With the tensors that it holds, so that a closure's weights can be found again. Raises NotPortable.

    `names` gives, by address, the names of those that are the reference's own.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(value)
        # The pickler remembers what it has written, so these come back as the very tensors that the value holds.
        pickler.dump([((names or {}).get(address, ""), each) for address, each in pickler.tensors.items()])
    except Exception as error:
        raise NotPortable(f"{type(error).__name__}: {error}") from None
    content = buffer.getvalue()
    for name in torch.library._defs:
        parts = (part.encode() for part in name.partition(".")[0].split("::"))
        if name not in STOCK_OVERLOADS and not name.startswith("aten::") and all(part in content for part in parts):
            raise NotPortable(f"the operator {name} is registered in this process")
    return Snapshot(origin="", entry=_PICKLE, files=((_PICKLE, content),))


@contextmanager
def kept_live(value: object) -> Iterator[Snapshot]:
    """A snapshot that stands for the value itself, in this process alone."""
    key = str(id(value)).encode()
    _live[key] = value
    try:
        yield Snapshot(origin="", entry=_LIVE, files=((_LIVE, key),))
    finally:
        del _live[key]


def unpickled(snapshot: Snapshot) -> tuple[Any, list[tuple[str, torch.Tensor]]]:
    """The value, and the tensors that it holds with their names."""
    ((kind, content),) = snapshot.files
    if kind == _LIVE:
        # The judge changes a module's parameters, and this one is the user's.
        return copy.deepcopy(value) if isinstance(value := _live[content], torch.nn.Module) else value, []
    unpickler = pickle.Unpickler(io.BytesIO(content))
    try:
        return unpickler.load(), unpickler.load()
    except Exception as error:
        raise NotPortable(f"{type(error).__name__}: {error}") from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that knows Triton's kernels, and notes each tensor that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # A parameter is met before its data, which is another tensor at the same address.
            self.tensors.setdefault(value.data_ptr(), value)
        elif isinstance(value, CodeType):
            # cloudpickle drops the file's name, which messages give and Triton reads the source by.
            return marshal.loads, (marshal.dumps(value),)
        elif not isinstance(value, type) and "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            raise NotPortable("torch.compile's result holds the state of this process")
        elif type(value).__name__ in ("JITFunction", "InterpretedFunction"):
            return _reduced_triton_kernel(value)
        return super().reducer_override(value)


def _reduced_triton_kernel(kernel: Any) -> tuple[Any, ...]:
    function = kernel.fn
    module, name, file = function.__module__, function.__name__, function.__code__.co_filename
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is kernel:
        return _imported, (module, name)
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {each: getattr(kernel, each) for each in names if hasattr(kernel, each)}
    return _jitted, (function, file, linecache.getlines(file), options)


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _jitted(function: Function, file: str, lines: list[str], options: dict[str, Any]) -> Any:
    """Triton reads a kernel's source, and a notebook's cell is in no file."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return import_module("triton").jit(function, **options)
