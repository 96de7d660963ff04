"""Turns an exception from a kernel's code into plain data, which is all that the judge sees of it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opgauge.judge.candidate.interface import KernelError
from opgauge.kernels.loaders.cpp import BuildError
from opgauge.records.errors import Unjudgeable
from opgauge.records.kernel import Kernel
from opgauge.records.text import ends_of

MESSAGE_CHARACTERS = 2000


@contextmanager
def as_kernel_error(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A skip is in no score, so a kernel does not get one by raising the judge's own exception.
        if isinstance(error, Unjudgeable) and _is_raised_by_the_judge(error):
            raise
        message = describe(error) + _line_in(kernel, error)
        if is_out_of_memory(error):
            raise KernelError(message, "out of memory") from None
        if isinstance(error, NotImplementedError):
            raise KernelError(message, "declined") from None
        if isinstance(error, Exception):
            raise KernelError(message, "raised") from None
        raise KernelError(message, "exit" if isinstance(error, SystemExit) else "interrupt") from None


def describe(error: BaseException) -> str:
    is_own = isinstance(error, Unjudgeable | BuildError | KernelError)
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


def _is_raised_by_the_judge(error: BaseException) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).startswith("opgauge.")
