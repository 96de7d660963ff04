"""One loader for each kind of kernel. Importing this package imports torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opgauge.kernels.loaders.cpp import CppKernel
from opgauge.kernels.loaders.json_solution import JsonSolution
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.package import PackageKernel
from opgauge.kernels.loaders.peers import PeerKernel
from opgauge.kernels.loaders.pickled import PickledKernel
from opgauge.kernels.loaders.python import PythonKernel
from opgauge.records.kernel import Kernel, Kind

_LOADERS: dict[Kind, Callable[[Kernel, Path], LoadedKernel]] = {
    Kind.PEER: PeerKernel,
    Kind.CALLABLE: PickledKernel,
    Kind.CUDA: CppKernel,
    Kind.CPP: CppKernel,
    Kind.JSON: JsonSolution,
    Kind.PACKAGE: PackageKernel,
}


def load_kernel(kernel: Kernel, scratch: Path, shared_names: Mapping[str, Any] | None = None) -> LoadedKernel:
    """Builds or imports a kernel from its snapshot, which may be written into the folder `scratch`.

    A Python kernel may use `shared_names` without defining them.
    """
    if kernel.kind is Kind.PYTHON:
        return PythonKernel(kernel, scratch, shared_names or {})
    return _LOADERS[kernel.kind](kernel, scratch)
