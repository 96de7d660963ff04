"""Loads a kernel that is a Python file: PyTorch, Triton, or a plan for WGSL."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path, PurePath
from typing import Any

from opgauge.kernels.loaders.cpp import own_extension_folder
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.private_imports import PrivateImports
from opgauge.kernels.snapshot import write_snapshot
from opgauge.kernels.solutions import MODULE_CLASS
from opgauge.ops.operator import Function, Operator
from opgauge.records.kernel import Kernel


class PythonKernel(LoadedKernel):
    """The function or the module that a kernel's file defines, imported with its own copy of each helper."""

    def __init__(self, kernel: Kernel, scratch: Path, shared_names: Mapping[str, Any]) -> None:
        assert kernel.snapshot is not None and kernel.path is not None
        folder = write_snapshot(kernel, scratch)
        entry = folder / kernel.snapshot.entry
        self._imports = PrivateImports(folder, entry, PurePath(kernel.path).parent.parent, shared_names)
        try:
            with own_extension_folder(kernel) if kernel.is_solution and kernel.runs_a_compiler else nullcontext():
                names = vars(self._imports.run_entry())
            function = names.get(kernel.function, names.get(MODULE_CLASS))
            if not callable(function):
                kind = "class" if kernel.function == MODULE_CLASS else "function"
                raise AttributeError(f"{entry.name} defines no {kind} named {kernel.function}")
        except BaseException:
            self.unload()
            raise
        self.entry: Function = function

    def function_for(self, operator: Operator) -> Function:
        return self.entry

    def unload(self) -> None:
        self._imports.close()
