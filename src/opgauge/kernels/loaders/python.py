"""Imports a kernel from the source that its job carries."""

import importlib.util
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from opgauge.kernels.loaders.cpp import Built, build_kernel
from opgauge.records.job import Kernel
from opgauge.records.kernel_files import is_compiled


@cache
def load_kernel(kernel: Kernel) -> Callable[..., Any] | Built:
    return import_kernel(kernel)


def callable_as(
    loaded: Callable[..., Any] | Built, parameters: Sequence[str], defaults: Mapping[str, Any]
) -> Callable[..., Any]:
    """For an operator with these parameters."""
    return loaded.taking(parameters, defaults) if isinstance(loaded, Built) else loaded


def import_kernel(kernel: Kernel) -> Callable[..., Any] | Built:
    """Runs the very bytes that the result is keyed on, even if the file has been edited since."""
    if is_compiled(kernel):
        return build_kernel(kernel)
    assert kernel.path is not None
    path = Path(kernel.path)
    # Helper modules may sit beside the kernel, or at the top of its kernel directory.
    sys.path += [folder for folder in (str(path.parent), str(path.parent.parent)) if folder not in sys.path]
    module = ModuleType(f"opgauge_kernel_{kernel.digest}")
    module.__file__ = kernel.path
    sys.modules[module.__name__] = module
    code = compile(kernel.source, kernel.path, "exec", dont_inherit=True)
    # Triton and tracebacks read source through linecache.
    text = importlib.util.decode_source(kernel.source)
    linecache.cache[kernel.path] = (len(text), None, [f"{line}\n" for line in text.split("\n")], kernel.path)
    exec(code, module.__dict__)
    function = getattr(module, kernel.function, None)
    if not callable(function):
        raise AttributeError(f"{path.name} defines no function named {kernel.function}")
    return function  # type: ignore[no-any-return]
