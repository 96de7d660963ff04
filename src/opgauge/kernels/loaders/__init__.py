"""One loader for each kind of kernel. Importing this package imports torch."""

from collections.abc import Callable
from pathlib import Path

from opgauge.kernels.loaders.cpp import CppKernel
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.peers import PeerKernel
from opgauge.kernels.loaders.python import PythonKernel
from opgauge.records.kernel import Kernel, Kind

_LOADERS: dict[Kind, Callable[[Kernel, Path], LoadedKernel]] = {
    Kind.PEER: PeerKernel,
    Kind.PYTHON: PythonKernel,
    Kind.CUDA: CppKernel,
    Kind.CPP: CppKernel,
}


def load_kernel(kernel: Kernel, scratch: Path) -> LoadedKernel:
    """Builds or imports a kernel from its snapshot, which may be written into the folder `scratch`."""
    return _LOADERS[kernel.kind](kernel, scratch)
