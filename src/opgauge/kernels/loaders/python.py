"""Loads a kernel that is a Python file: PyTorch, Triton, or a plan for WGSL."""

from pathlib import Path, PurePath

from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.private_imports import PrivateImports
from opgauge.kernels.snapshot import write_snapshot
from opgauge.ops.operator import Function, Operator
from opgauge.records.kernel import Kernel


class PythonKernel(LoadedKernel):
    """The function that a kernel's file defines, imported from the snapshot with its own copy of each helper."""

    def __init__(self, kernel: Kernel, scratch: Path) -> None:
        assert kernel.snapshot is not None and kernel.path is not None
        folder = write_snapshot(kernel, scratch)
        entry = folder / kernel.snapshot.entry
        self._imports = PrivateImports(folder, entry, PurePath(kernel.path).parent.parent)
        try:
            function = getattr(self._imports.run_entry(), kernel.function, None)
            if not callable(function):
                raise AttributeError(f"{entry.name} defines no function named {kernel.function}")
        except BaseException:
            self.unload()
            raise
        self._function: Function = function

    def function_for(self, operator: Operator) -> Function:
        return self._function

    def unload(self) -> None:
        self._imports.close()
