"""Loads a kernel that is a C++ or CUDA file. It is built once, and the build is kept."""

import fcntl
import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.snapshot import cache_folder, write_snapshot
from opgauge.ops.operator import Function, Operator
from opgauge.records.kernel import Kernel, Kind

# Other workers that come to the same kernel need not each wait for the same errors.
FAILURE_KEPT_S = 60
# A template error can run to thousands of lines, and its cause is in the first.
MESSAGE_CHARACTERS = 1800
# A folder such as `exp` or `clone` shares its name with the C library's functions, so the one on tensors is picked.
# Nothing can be deduced where those include a template, hence the four plain signatures.
_BINDING = """
#line 1 "<binding>"
namespace opgauge {
using at::Tensor;
template <typename Returned, typename... Parameters> auto pick(Returned (*found)(Parameters...)) { return found; }
template <typename... Parameters> auto pick(Tensor (*found)(Parameters...)) { return found; }
inline auto pick(Tensor (*found)(Tensor)) { return found; }
inline auto pick(Tensor (*found)(const Tensor&)) { return found; }
inline auto pick(Tensor (*found)(Tensor, Tensor)) { return found; }
inline auto pick(Tensor (*found)(const Tensor&, const Tensor&)) { return found; }
template <typename Returned, typename... Parameters>
void bind(pybind11::module_& module, Returned (*kernel)(Parameters...)) {
    module.def("kernel", torch::wrap_pybind_function(*kernel));
    module.attr("arity") = sizeof...(Parameters);
}
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { opgauge::bind(module, opgauge::pick(&::FUNCTION)); }
"""
_NINJAS_OWN = re.compile(r"\[\d+/\d+\] |Error building extension|FAILED: |ninja: |.*-DTORCH_EXTENSION_NAME")


class BuildError(Exception):
    """A failed build. Its message is the start of the compiler's."""


class CppKernel(LoadedKernel):
    """A C++ or CUDA function, built into a Python extension."""

    def __init__(self, kernel: Kernel, scratch: Path) -> None:
        module = _extension(kernel, scratch)
        self._function, self._arity = module.kernel, module.arity

    def function_for(self, operator: Operator) -> Function:
        """C++ has no keywords, so it gets the operator's arguments in order, as many as it has parameters."""
        function, arity, defaults = self._function, self._arity, operator.defaults
        names = list(dict.fromkeys([*operator.parameters, *defaults]))
        taken = names[:arity]

        def kernel(*positional: Any, **keyword: Any) -> Any:
            if len(positional) == arity and not keyword:
                return function(*positional)
            given = dict(zip(names, positional, strict=False)) | keyword
            for name in given.keys() - taken:
                if isinstance(given[name], torch.Tensor) or name not in defaults or given[name] != defaults[name]:
                    raise TypeError(f"the C++ function has {arity} parameters, and none for `{name}`")
            return function(*(given[name] if name in given else defaults[name] for name in taken))

        return kernel


@contextmanager
def own_extension_folder(kernel: Kernel) -> Iterator[Path]:
    """Meanwhile, PyTorch builds extensions in a folder of this kernel's. Many solutions give theirs the same name."""
    import ninja

    folder = cache_folder() / "builds" / f"{kernel.digest}-{torch.__version__}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "opgauge.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for left_by_a_killed_build in folder.glob("*/lock"):
            left_by_a_killed_build.unlink()
        path = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
        with mock.patch.dict(os.environ, PATH=path, TORCH_EXTENSIONS_DIR=str(folder)):
            yield folder


@contextmanager
def failure_kept(folder: Path) -> Iterator[None]:
    """Surrounds a build in this folder. Raises BuildError if it fails, or if it has just failed in another worker."""
    failure = folder / "errors.txt"
    if failure.exists() and time.time() - failure.stat().st_mtime < FAILURE_KEPT_S:
        raise BuildError(failure.read_text())
    try:
        yield
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if not _NINJAS_OWN.match(line)]
        message = "\n".join(lines or [str(error)]).strip()[:MESSAGE_CHARACTERS]
        failure.write_text(message)
        raise BuildError(message) from None


def _extension(kernel: Kernel, scratch: Path) -> Any:
    """From the cache of builds, if it is there."""
    is_cuda = kernel.kind is Kind.CUDA
    machine = (torch.cuda.get_device_capability(), os.environ.get("TORCH_CUDA_ARCH_LIST")) if is_cuda else ()
    identity = (kernel.digest, kernel.function, _BINDING, torch.__version__, sys.version, machine)
    name = f"opgauge_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"
    folder = cache_folder() / "builds" / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "opgauge.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "built").exists():
            spec = importlib.util.spec_from_file_location(name, folder / f"{name}.so")
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            assert kernel.snapshot is not None
            module = _build(kernel, write_snapshot(kernel, scratch) / kernel.snapshot.entry, name, folder)
            (folder / "built").touch()
            for intermediate in folder.glob("*.o"):
                intermediate.unlink()
    return module


def _build(kernel: Kernel, path: Path, name: str, folder: Path) -> Any:
    import ninja
    from torch.utils.cpp_extension import load_inline

    # PyTorch's own lock is a file that a killed build leaves behind, and the next would wait for ever.
    (folder / "lock").unlink(missing_ok=True)
    own, binding = _numbered(path), _BINDING.replace("FUNCTION", kernel.function)
    declarations = path.with_suffix(".cpp")
    if kernel.kind is Kind.CPP:
        cpp, cuda = own + binding, None
    elif declarations.exists():
        cpp, cuda = _numbered(declarations) + binding, own
    else:
        cpp, cuda = "", f"#include <torch/extension.h>\n{own}{binding}"
    # An environment that is not activated has ninja, but not on its path.
    search_path = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
    with failure_kept(folder), mock.patch.dict(os.environ, PATH=search_path):
        return load_inline(
            name,
            cpp,
            cuda,
            extra_cflags=["-O3"],
            extra_cuda_cflags=["-O3"],
            extra_include_paths=[str(path.parent), str(path.parent.parent)],
            build_directory=str(folder),
            no_implicit_headers=not cpp,
        )


def _numbered(path: Path) -> str:
    """A file's text, marked so that the compiler's messages name that file and its lines."""
    source = path.read_text(encoding="utf-8-sig", errors="replace")
    return f"#line 1 {json.dumps(str(path), ensure_ascii=False)}\n{source}\n"
