"""Says what a JSON solution needs that this machine lacks: a GPU, a compiler or a package.

Only what its `spec` declares counts. Any other failure to import is the solution's own fault.
"""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path, PurePath

import torch

from opgauge.kernels.json_solutions import Spec
from opgauge.records.kernel import Kernel

# For each language that is embedded in Python, its module and the package that has it.
_PACKAGES = {
    "triton": ("triton", "triton"),
    "cute_dsl": ("cutlass", "nvidia-cutlass-dsl"),
    "cutile": ("cuda.tile", "cuda-tile"),
    "cudnn_frontend": ("cudnn", "nvidia-cudnn-frontend"),
    "tilelang": ("tilelang", "tilelang"),
}
_CUDA_LANGUAGES = frozenset({"cuda", "cuda_cpp", "cutlass", "cudnn", "cublas", *_PACKAGES} - {"triton"})
_IMPORT = re.compile(rb"^[ \t]*(?:import|from)[ \t]+(\w+)", re.MULTILINE)


def cutlass_folder() -> Path:
    return Path(os.environ.get("CUTLASS_DIR") or "/usr/local/cutlass")


def uses_cuda(kernel: Kernel, spec: Spec) -> bool:
    assert kernel.snapshot is not None
    has_source = any(path.endswith(".cu") for path, _ in kernel.snapshot.files)
    return has_source or not _CUDA_LANGUAGES.isdisjoint(spec.languages)


def needs_gpu(kernel: Kernel, spec: Spec) -> str | None:
    """The words for that need, if it has it."""
    if uses_cuda(kernel, spec):
        return "a CUDA device"
    if "triton" in spec.languages and os.environ.get("TRITON_INTERPRET", "0") == "0":
        return "a CUDA device, or else TRITON_INTERPRET=1"
    return None


def missing_here(kernel: Kernel, spec: Spec) -> str | None:
    """The words for the first need that is not met."""
    if not torch.cuda.is_available() and (gpu := needs_gpu(kernel, spec)):
        return gpu
    return _missing_to_build(kernel, spec) if kernel.is_compiled else _missing_to_import(kernel, spec)


def _missing_to_build(kernel: Kernel, spec: Spec) -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME, get_cxx_compiler

    if spec.binding == "tvm-ffi" and not _is_installed("tvm_ffi"):
        return "the package apache-tvm-ffi"
    if shutil.which(compiler := get_cxx_compiler()) is None:
        return f"a C++ compiler, and there is no {compiler} on the PATH"
    if uses_cuda(kernel, spec) and not (CUDA_HOME and Path(CUDA_HOME, "bin", "nvcc").exists()):
        return "the CUDA compiler; set CUDA_HOME to the toolkit's folder"
    if "cutlass" in declared_names(spec) and not (cutlass_folder() / "include").is_dir():
        return "CUTLASS's headers; set CUTLASS_DIR to the folder that has include/cutlass"
    return None


def _missing_to_import(kernel: Kernel, spec: Spec) -> str | None:
    """A dependency need not be a Python package, so it counts only if the sources import it, anywhere."""
    assert kernel.snapshot is not None
    files = kernel.snapshot.files
    imported = {name.decode() for _, content in files for name in _IMPORT.findall(content)}
    own = {PurePath(part).stem for path, _ in files for part in PurePath(path).parts[1:]}
    needed = [_PACKAGES[each] for each in spec.languages if each in _PACKAGES]
    needed += [(name, name) for name in sorted(imported - own) if name.lower() in declared_names(spec)]
    return next((f"the package {package}" for module, package in needed if not _is_installed(module)), None)


def declared_names(spec: Spec) -> set[str]:
    """Its languages and dependencies. `flashinfer-python>=0.2` gives `flashinfer_python`, and each of its words."""
    names = [re.split(r"[^\w-]", each.strip().lower())[0] for each in spec.dependencies]
    return {*spec.languages, *(word for name in names for word in (name.replace("-", "_"), *name.split("-")))}


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
