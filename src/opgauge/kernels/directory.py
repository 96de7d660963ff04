"""The kernels of one kernel directory, and which of them stand for an operator."""

import difflib
import logging
import os
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from msgspec import structs

from opgauge.cases.packages import package_folders
from opgauge.cases.sources import FUSED_FOLDER
from opgauge.kernels.layout import folder_names, kernel_files
from opgauge.kernels.peers import PEERS
from opgauge.kernels.snapshot import read_kernel
from opgauge.kernels.webgpu.finding import Packages
from opgauge.records.definition import Definition
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel

log = logging.getLogger(__name__)

LIBRARY = Path(__file__).parents[1] / "library"
# Where a library kernel runs, by the last word of its name. On a CPU, `library` means the PyTorch references.
_LIBRARY_DEVICES = {"torch": ("cpu",), "triton": ("cuda",), "any": ("cpu", "cuda"), "wgsl": ("webgpu",)}
FOLDERS_NAMED = 5


class KernelDirectory:
    """The library, a kernel directory, one operator's folder, or one file. A kernel is read when it is first needed.

    The WebGPU packages in a directory are among its kernels.
    """

    def __init__(self, choice: str | os.PathLike[str]) -> None:
        self.name, self._is_library = os.fspath(choice), choice == "library"
        # Not resolved: a link's own name may be the operator's.
        path = LIBRARY if self._is_library else Path(os.path.abspath(choice))  # noqa: PTH100
        if (text := str(path)) != text.encode(errors="replace").decode():
            # Workers and the run folder hold this path as text.
            raise OpgaugeError(f"the kernels' path is not UTF-8 text; rename it: {text!r}")
        self._files: dict[str, list[Path]] = {}
        self._kernels: dict[Path, Kernel] = {}
        try:
            if not path.exists():
                raise OpgaugeError(f"{choice}: no such kernel directory, and not one of library, {', '.join(PEERS)}")
            for file in kernel_files(path):
                self._files.setdefault(file.parent.name, []).append(file)
            self._packages = Packages(self.name, package_folders(path))
        except OSError as error:
            raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
        if not self._files:
            raise OpgaugeError(f"{choice}: no kernels; expected files like relu/relu_implementation_v1.py")

    def assign(self, ops: Collection[str], definitions: Mapping[str, Definition]) -> dict[str, list[Kernel]]:
        """The kernels for each operator that has any. `definitions` gives each defined operator's definition."""
        ops = [op for op in ops if _is_for_library(op, definitions.get(op))] if self._is_library else ops
        if self._is_older_layout(ops):
            log.warning("no folder of %s names an overload, so each stands for all overloads", self.name)
        found = {
            op: [self._kernel(file) for name in names for file in self._files[name]]
            for op, names in self._folders(ops).items()
        }
        for op, packages in self._packages.assign(ops).items():
            found.setdefault(op, []).extend(packages)
        return found

    def unused_folders(self, ops: Collection[str]) -> str | None:
        """Names the folders that stand for none of these operators, the likely misspellings first."""
        used = {name for names in self._folders(ops).values() for name in names}
        if self._is_library or not (unused := self._files.keys() - used):
            return None
        free = {folder_names(op)[-1] for op in ops} - used
        nearest = {name: difflib.get_close_matches(name, free, 1, cutoff=0.7) for name in sorted(unused)}
        named = [f"{name}/ (did you mean {near[0]}/?)" for name, near in nearest.items() if near]
        named += [f"{name}/" for name, near in nearest.items() if not near]
        more = f" and {len(named) - FOLDERS_NAMED} more" if len(named) > FOLDERS_NAMED else ""
        return f"{', '.join(named[:FOLDERS_NAMED])}{more} in {self.name}"

    def _folders(self, ops: Collection[str]) -> dict[str, list[str]]:
        folders = {op: [name for name in folder_names(op) if name in self._files] for op in ops}
        if self._is_older_layout(ops):
            folders = {op: names or list({_bare_name(op)} & self._files.keys()) for op, names in folders.items()}
        return {op: names for op, names in folders.items() if names}

    def _is_older_layout(self, ops: Collection[str]) -> bool:
        """No folder names an overload, and one could only be meant for an overload other than `default`."""
        if any("__" in name.strip("_") and not name.startswith("ai__") for name in self._files):
            return False
        return any(
            _bare_name(op) in self._files and f"aten.{_bare_name(op)}.default" not in ops
            for op in ops
            if op.startswith("aten.")
        )

    def _kernel(self, file: Path) -> Kernel:
        if file not in self._kernels:
            kernel = read_kernel(file)
            if self._is_library:
                devices = _LIBRARY_DEVICES[kernel.name.rpartition("_")[2]]
                kernel = structs.replace(kernel, devices=devices, selector="library")
            self._kernels[file] = kernel
        return self._kernels[file]


def _is_for_library(op: str, definition: Definition | None) -> bool:
    """A library folder that is named after a bundled definition stands for that definition and nothing else.

    A user's `rms_norm.py` may compute anything, and `aten.rms_norm` takes other arguments.
    """
    if definition is None:
        return _bare_name(op) not in _bundled_names()
    snapshot = definition.snapshot
    return snapshot is not None and Path(snapshot.origin, snapshot.entry).resolve().parent == FUSED_FOLDER.resolve()


@cache
def _bundled_names() -> frozenset[str]:
    return frozenset(file.stem for file in FUSED_FOLDER.glob("*.py"))


def _bare_name(op: str) -> str:
    return op.removeprefix("aten.").partition(".")[0]
