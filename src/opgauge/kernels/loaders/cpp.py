"""Builds a C++ or CUDA kernel once, and keeps what it built."""

import fcntl
import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opgauge.records.job import Kernel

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
    pass


@dataclass(frozen=True)
class Built:
    function: Callable[..., Any]
    arity: int

    def taking(self, parameters: Sequence[str], defaults: Mapping[str, Any]) -> Callable[..., Any]:
        """C++ has no keywords, so it gets the operator's arguments in order, as many as it has parameters."""
        names = list(dict.fromkeys([*parameters, *defaults]))
        function, taken = self.function, names[: self.arity]

        def kernel(*positional: Any, **keyword: Any) -> Any:
            if len(positional) == self.arity and not keyword:
                return function(*positional)
            given = dict(zip(names, positional, strict=False)) | keyword
            for name in given.keys() - taken:
                if isinstance(given[name], torch.Tensor) or name not in defaults or given[name] != defaults[name]:
                    raise TypeError(f"the C++ function has {self.arity} parameters, and none for `{name}`")
            return function(*(given[name] if name in given else defaults[name] for name in taken))

        return kernel


def build_kernel(kernel: Kernel) -> Built:
    assert kernel.path is not None
    path = Path(kernel.path)
    machine = (torch.cuda.get_device_capability(), os.environ.get("TORCH_CUDA_ARCH_LIST")) if _is_cuda(path) else ()
    identity = (kernel.digest, kernel.function, path.suffix, _BINDING, torch.__version__, sys.version, machine)
    name = f"opgauge_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opgauge", "builds", name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "opgauge.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "built").exists():
            spec = importlib.util.spec_from_file_location(name, folder / f"{name}.so")
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = _built(kernel, path, name, folder)
            (folder / "built").touch()
            for intermediate in folder.glob("*.o"):
                intermediate.unlink()
    return Built(module.kernel, module.arity)


def _is_cuda(path: Path) -> bool:
    return path.suffix == ".cu"


def _built(kernel: Kernel, path: Path, name: str, folder: Path) -> Any:
    import ninja
    from torch.utils.cpp_extension import load_inline

    failure = folder / "errors.txt"
    if failure.exists() and time.time() - failure.stat().st_mtime < FAILURE_KEPT_S:
        raise BuildError(failure.read_text())
    # PyTorch's own lock is a file that a killed build leaves behind, and the next would wait for ever.
    (folder / "lock").unlink(missing_ok=True)
    own, binding = _numbered(path, kernel.source), _BINDING.replace("FUNCTION", kernel.function)
    declarations = path.with_suffix(".cpp")
    if not _is_cuda(path):
        cpp, cuda = own + binding, None
    elif declarations.exists():
        cpp, cuda = _numbered(declarations, declarations.read_bytes()) + binding, own
    else:
        cpp, cuda = "", f"#include <torch/extension.h>\n{own}{binding}"
    try:
        # An environment that is not activated has ninja, but not on its path.
        with mock.patch.dict(os.environ, PATH=os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])):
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
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if not _NINJAS_OWN.match(line)]
        message = "\n".join(lines or [str(error)]).strip()[:MESSAGE_CHARACTERS]
        failure.write_text(message)
        raise BuildError(message) from None


def _numbered(path: Path, source: bytes) -> str:
    """So that the compiler's messages name the user's file and line."""
    return f"#line 1 {json.dumps(str(path), ensure_ascii=False)}\n{source.decode('utf-8-sig', errors='replace')}\n"
