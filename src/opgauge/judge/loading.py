"""Imports a kernel from the source that its job carries."""

import importlib.util
import linecache
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from opgauge.model.job import Kernel


@cache
def load_kernel(kernel: Kernel) -> Callable[..., Any]:
    return import_kernel(kernel)


def import_kernel(kernel: Kernel) -> Callable[..., Any]:
    """Runs the very bytes that the result is keyed on, even if the file has been edited since."""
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
