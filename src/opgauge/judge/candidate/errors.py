"""This module turns an exception from a kernel's code into plain data, which is all that the judge sees of it."""

import dis
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from opgauge.judge.candidate.interface import KernelError
from opgauge.kernels.loaders.cpp import BuildError
from opgauge.kernels.webgpu.package import PackageError
from opgauge.records.errors import Unjudgeable, UnmetNeed
from opgauge.records.kernel import Kernel
from opgauge.records.text import ends_of

MESSAGE_CHARACTERS = 2000
# The macros by which C++ code raises NotImplementedError.
_DECLINING_MACROS = (b"CHECK_NOT_IMPLEMENTED", b"AT_DISPATCH_", b"C10_THROW_ERROR")
# The modules whose frames lie between the judge's call and a runtime's refusal.
_JUDGES_MODULES = ("opgauge.judge.", "opgauge.runtimes.", "opgauge.kernels.", "contextlib", "functools")
_REFUSING_MODULES = ("opgauge.runtimes.", "opgauge.kernels.webgpu.", "opgauge.kernels.loaders.package")
_PYTORCHS = "raised_by_a_stock_operator"
_TRITON_HINT = "Triton found no GPU. To check the kernel on small cases without one, set TRITON_INTERPRET=1."


@contextmanager
def as_kernel_error(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A skip is in no score, so a kernel does not get one by raising the judge's own exception.
        if is_device_limit(error):
            raise
        message = describe(error) + _line_in(kernel, error)
        if "0 active drivers" in message:
            message += f"\n{_TRITON_HINT}"
        if is_out_of_memory(error):
            raise KernelError(message, "out of memory") from None
        if isinstance(error, NotImplementedError) and _is_raised_by(kernel, error):
            raise KernelError(message, "declined") from None
        if isinstance(error, Exception):
            raise KernelError(message, "raised") from None
        raise KernelError(message, "exit" if isinstance(error, SystemExit) else "interrupt") from None


def mark_as_pytorchs(error: NotImplementedError) -> None:
    """Notes that a stock operator raised it, which no traceback shows once it has passed through C++."""
    setattr(error, _PYTORCHS, True)


def is_device_limit(error: BaseException) -> bool:
    """Whether the runtime or a package's loader refused a call, as they do one that needs a missing feature."""
    if not isinstance(error, Unjudgeable):
        return False
    modules = [_module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return modules[-1].startswith(_REFUSING_MODULES) and all(each.startswith(_JUDGES_MODULES) for each in modules)


def is_unmet_need(error: BaseException) -> bool:
    """Whether a loader found such a need. One that comes from the kernel's own code does not count."""
    modules = (_module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, UnmetNeed) and all(each.startswith(("opgauge.", "contextlib")) for each in modules)


def describe(error: BaseException) -> str:
    is_own = isinstance(error, Unjudgeable | BuildError | PackageError | KernelError)
    text = str(error) if is_own else "".join(traceback.format_exception_only(error)).strip()
    shortened = text if isinstance(error, KernelError) else ends_of(text, MESSAGE_CHARACTERS)
    return shortened.encode(errors="replace").decode()


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None or isinstance(error, KernelError):
        return error is not None and error.kind == "out of memory"
    # PyTorch's CPU allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError) or is_out_of_memory(error.__cause__)


def _line_in(kernel: Kernel, error: BaseException) -> str:
    """The last line of the kernel's file that the exception passed through."""
    ending = f"/{kernel.snapshot.entry}" if kernel.snapshot else ()
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename.endswith(ending)
    ]
    return f" (line {lines[-1]} of the kernel's file)" if lines else ""


def _is_raised_by(kernel: Kernel, error: NotImplementedError) -> bool:
    """Whether the kernel's own code raised it, and so declines the call. PyTorch raises one for many a plain bug."""
    if hasattr(error, _PYTORCHS) or (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return _module_of(last.tb_frame).partition(".")[0] not in ("torch", "triton")
    # Native code raised it. A Python kernel has such code of its own only if it builds some.
    files = kernel.snapshot.files if kernel.snapshot else ()
    return kernel.is_compiled or any(macro in content for _, content in files for macro in _DECLINING_MACROS)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
