"""Work that a launcher does once, so that none of the workers that it forks has to. None of it touches a device."""

from contextlib import suppress
from importlib import import_module

# Triton imports all but the first only when it compiles its first kernel.
_TRITON_MODULES = ("triton", "triton.compiler.code_generator", "triton.experimental.gluon")


def preload_triton() -> None:
    """Imports Triton's compiler, and has it hash its own 400 MB for its cache's key.

    Together those take far longer than compiling a small kernel. If either fails, the kernel meets the error itself.
    """
    with suppress(Exception):
        for name in _TRITON_MODULES:
            import_module(name)
        import_module("triton.runtime.cache").triton_key()
        # Every worker on a GPU asks NVML about it.
        import_module("pynvml")


def preload_tritons_driver() -> None:
    """Loads the C module through which Triton calls CUDA. A confined kernel's empty cache would have it built anew."""
    with suppress(Exception):
        utilities = import_module("triton.backends.nvidia.driver").CudaUtils
        # The class has one instance, but looks for its module in the cache each time that it is called.
        utilities()
        utilities.__init__ = lambda _: None
