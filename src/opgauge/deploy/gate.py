"""Builds and drives gate.cpp, which spares the calls that end in ATen their detour through Python."""

import ctypes
import hashlib
import logging
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from opgauge.kernels.loaders.cpp import BuildError, failure_kept, own_extension_folder
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.kernel import Kernel

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ["-O2", "-fno-access-control"]
_FNV_PRIME = 0x100000001B3


class Gate:
    """The gate of one operator. It is made before the router is registered, and opened afterwards."""

    def __init__(self, library: ctypes.CDLL, function: Any, device: str) -> None:
        self._library, schema = library, function._schema
        self._handle = library.gate_new(schema.name.encode(), schema.overload_name.encode(), device == "cuda")

    def open(self, cases: Iterable[Arguments]) -> None:
        hashes = [sum(map(layout_hash, each.tensors())) % 2**64 for each in cases]
        self._library.gate_open(self._handle, (ctypes.c_uint64 * len(hashes))(*hashes), len(hashes))

    @property
    def passed(self) -> int:
        """The number of calls that it has sent to ATen."""
        return int(self._library.gate_passed(self._handle))

    def close(self) -> None:
        self._library.gate_delete(self._handle)


def layout_hash(spec: TensorSpec) -> int:
    value = spec.dtype.itemsize
    for size, stride in zip(spec.shape, spec.strides, strict=True):
        for each in (size, stride if size > 1 else 0):
            value = (value ^ each) * _FNV_PRIME % 2**64
    return value


@cache
def gate_library() -> ctypes.CDLL | None:
    """It is built once for each PyTorch. Without a C++ compiler there is a warning, and no gate."""
    from torch.utils import cpp_extension

    stand_in = Kernel(name="gate", digest=f"gate-{hashlib.sha256(content := _SOURCE.read_bytes()).hexdigest()[:16]}")
    try:
        with own_extension_folder(stand_in) as folder, failure_kept(folder):
            if not (built := folder / "opgauge_gate" / "opgauge_gate.so").with_suffix(".done").exists():
                (source := folder / _SOURCE.name).write_bytes(content)
                cpp_extension.load("opgauge_gate", [str(source)], extra_cflags=_FLAGS, is_python_module=False)
                built.with_suffix(".done").touch()
        library = ctypes.CDLL(str(built))
    except (BuildError, OSError) as error:
        log.warning("calls that end in ATen will pass through Python, since C++ cannot be built here: %.200s", error)
        return None
    handle = ctypes.c_void_p
    library.gate_new.argtypes, library.gate_new.restype = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_bool], handle
    library.gate_open.argtypes, library.gate_open.restype = [handle, handle, ctypes.c_size_t], None
    library.gate_passed.argtypes, library.gate_passed.restype = [handle], ctypes.c_uint64
    library.gate_delete.argtypes, library.gate_delete.restype = [handle], None
    return library
