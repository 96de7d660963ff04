"""Builds a JSON solution that is C++ or CUDA, as a PyTorch extension or as a library for TVM FFI.

Its sources and its build have lasting folders, so that ninja has nothing to do the second time.
"""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from opgauge.kernels.json_solutions import COMPILED_SUFFIXES, CompileOptions, Spec
from opgauge.kernels.loaders.cpp import failure_kept, own_extension_folder
from opgauge.kernels.loaders.solution_needs import cutlass_folder, declared_names, uses_cuda
from opgauge.ops.operator import Function
from opgauge.records.kernel import Kernel

# The libraries that a solution asks for by naming them as a language or a dependency.
_LIBRARIES = {"cublas": ("cublas", "cublasLt"), "cudnn": ("cudnn",)}


def built_function(kernel: Kernel, spec: Spec, sources: Path) -> Function:
    """`sources` is the folder in which its files have been written."""
    assert kernel.snapshot is not None
    paths = [str(sources.parent / path) for path, _ in kernel.snapshot.files if path.endswith(COMPILED_SUFFIXES)]
    name, is_cuda = f"solution_{kernel.digest}", uses_cuda(kernel, spec)
    options = _options(spec, sources, is_cuda=is_cuda)
    with own_extension_folder(kernel) as folder, failure_kept(folder):
        if spec.binding == "torch":
            from torch.utils.cpp_extension import load

            module = load(name, paths, with_cuda=is_cuda, **options)
        else:
            import tvm_ffi.cpp

            library = tvm_ffi.cpp.build(
                name,
                cpp_files=[each for each in paths if not each.endswith(".cu")],
                cuda_files=[each for each in paths if each.endswith(".cu")],
                build_directory=str(folder / name),
                **options,
            )
            module = tvm_ffi.load_module(library)
    if not callable(function := getattr(module, kernel.function, None)):
        raise AttributeError(f"the build exports no function named {kernel.function}")
    return function if spec.binding == "torch" else _returning_tensors(function)


def _options(spec: Spec, sources: Path, *, is_cuda: bool) -> dict[str, Any]:
    given = spec.compile_options or CompileOptions(cuda_cflags=[])
    cflags, cuda_flags, ld_flags = list(given.cflags), list(given.cuda_cflags), list(given.ld_flags)
    includes = [sources, cutlass_folder() / "include", cutlass_folder() / "tools" / "util" / "include"]
    if spec.binding == "torch":
        # PyTorch's headers need the standard that it asks for, which may be later than when the solution was written.
        cflags, cuda_flags = ([each for each in flags if not _is_old_standard(each)] for flags in (cflags, cuda_flags))
    if is_cuda:
        from torch.utils.cpp_extension import CUDA_HOME

        # flashinfer-bench links cuBLAS without being asked, and both benchmarks link the driver.
        named = declared_names(spec) | ({"cublas"} if spec.binding == "tvm-ffi" else set())
        ld_flags += [f"-l{each}" for word, libraries in _LIBRARIES.items() if word in named for each in libraries]
        ld_flags = [part for flag in (*ld_flags, "-lcuda") for part in _located(flag)]
        ld_flags += [f"-L{CUDA_HOME}/lib64", "-lcudart"]
        includes.append(Path(CUDA_HOME or "", "include"))
        # A small toolkit has no headers for cuBLAS and the like, but PyTorch's wheels do. They are searched last.
        fallbacks = [f"-idirafter{each}" for each in _in_wheels("*/include")]
        cflags += map(shlex.quote, fallbacks)
        cuda_flags += (shlex.quote(f"-Xcompiler={each}") for each in fallbacks)
        cuda_flags += _architecture(cuda_flags) if spec.binding == "torch" else []
    return {
        "extra_cflags": cflags,
        "extra_cuda_cflags": cuda_flags,
        "extra_ldflags": ld_flags,
        "extra_include_paths": [str(each) for each in includes if each.is_dir()],
    }


def _is_old_standard(flag: str) -> bool:
    return flag.lstrip("-") in ("std=c++11", "std=c++14", "std=c++17")


def _architecture(flags: list[str]) -> list[str]:
    """From Hopper on, a GPU's matrix instructions need the target that is for its architecture alone."""
    major, minor = torch.cuda.get_device_capability()
    if major < 9 or os.environ.get("TORCH_CUDA_ARCH_LIST") or any("arch" in each for each in flags):
        return []
    return [f"-gencode=arch=compute_{major}{minor}a,code=sm_{major}{minor}a"]


def _located(flag: str) -> list[str]:
    """Points the linker to the copy of an NVIDIA library that PyTorch uses. `-l` misses it, for its version."""
    if flag == "-lcuda":
        found = [Path(each.path) for each in psutil.Process().memory_maps() if "/libcuda.so" in each.path]
    else:
        found = _in_wheels(f"*/lib/lib{flag[2:]}.so.*") if flag.startswith("-l") and flag[2:].isalnum() else []
    return [shlex.quote(str(found[0])), shlex.quote(f"-Wl,-rpath,{found[0].parent}")] if found else [flag]


def _in_wheels(pattern: str) -> list[Path]:
    return [path for folder in sys.path for path in sorted(Path(folder, "nvidia").glob(pattern))]


def _returning_tensors(function: Function) -> Function:
    """TVM FFI returns tensors and arrays of its own."""
    import tvm_ffi

    def converted(value: Any) -> Any:
        if isinstance(value, tvm_ffi.Tensor):
            return torch.from_dlpack(value)  # type: ignore[attr-defined]
        return list(map(converted, value)) if isinstance(value, tvm_ffi.Array) else value

    return lambda *arguments: converted(function(*arguments))
