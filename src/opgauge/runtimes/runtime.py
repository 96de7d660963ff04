"""The boundary between the judge and a device."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch

from opgauge.records.job import Environment

Work = Callable[[], object]

# What new memory holds in a kernel's first checked call, and in its second. 0xFF is NaN in every common
# float; 0x7F covers an integer that should be -1.
POISON_BYTES = (0xFF, 0x7F)


class Reading(NamedTuple):
    seconds: float
    # Gives the call's outputs.
    outputs: Work
    # How long the host took to start the work, where that is apart from `seconds`.
    host_s: float | None = None


class Stopwatch(ABC):
    """Times one piece of work again and again, and may learn about it as it goes."""

    # Set once its times mean less than the runtime's timer promises.
    caveat: str | None = None

    @abstractmethod
    def time(self, prepare: Callable[[], Work]) -> Reading:
        """One call of what `prepare` returns. `prepare` is not timed."""


class Runtime(ABC):
    # As --device names it.
    name: str
    # Where the judge keeps its tensors.
    device: torch.device
    # Tells it from the machine's other devices, where separate runs should take turns on it.
    serial: str | None = None
    # A fault of the device itself that can make a right kernel look wrong.
    known_fault: str | None = None
    # Whether its language promises to carry NaN and infinity through arithmetic.
    keeps_non_finite = True
    # Whether work is launched on a device with a clock of its own.
    launches = True

    @abstractmethod
    def environment(self) -> Environment: ...

    @abstractmethod
    def stopwatch(self) -> Stopwatch: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all the work that was started, and raises if any of it faulted."""

    def is_usable(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def room_for_workers(self) -> int:
        """How many workers are worth putting on the device, given the cores for them."""
        return 1

    def release_memory(self, *, keeping_bytes: int) -> None:  # noqa: B027
        """Gives cached memory back if there is more than that, so that other workers can have it."""

    @contextmanager
    def noticing_timers(self, notice: Callable[[], None]) -> Iterator[None]:
        """Calls `notice` before a kernel times something on the device, as an autotuner does."""
        yield

    @contextmanager
    def delaying_side_work(self) -> Iterator[Collection[object]]:
        """Holds up the queues other than the caller's that a kernel turns to, and yields those."""
        yield ()

    def stage(self, kernel: Callable[..., Any], positional: list[Any], keyword: dict[str, Any]) -> Work:
        """Does what need not be timed. The work that it returns gives the kernel's outputs as tensors."""
        return partial(kernel, *positional, **keyword)

    def stream(self, nbytes: int, *, reads: bool) -> Work:
        """The floor's work: one plain pass that reads half of `nbytes` and writes the rest, or only writes."""
        if not reads:
            target = torch.empty(-(-nbytes // 4), dtype=torch.int32, device=self.device)
            return lambda: target.fill_(0x5A5A5A5A)
        source = torch.arange(-(-nbytes // 16), dtype=torch.int64, device=self.device).view(torch.int32)
        target = torch.empty_like(source)
        return lambda: torch.bitwise_not(source, out=target)

    def working_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        """Those that a product of `dtype` could be worked in. Half precision may be emulated, and slow."""
        return [dtype, torch.float32] if dtype.itemsize < 4 else [dtype]

    def product(self, size: int, dtype: torch.dtype, *, as_convolution: bool) -> tuple[Work, int]:
        """Work that is nothing but matrix arithmetic, as much as in a square product of `size`, and its FLOPs."""
        generator = torch.Generator(self.device).manual_seed(0)
        # Zeros would run faster than real data.
        left, right, out = torch.randn(3, size, size, dtype=dtype, device=self.device, generator=generator)
        return lambda: torch.mm(left, right.T, out=out), 2 * size**3


def software_details() -> dict[str, str]:
    details = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "onnx", "onnxruntime"):
        with suppress(metadata.PackageNotFoundError):
            details[package] = metadata.version(package)
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        details["triton_interpreter"] = "on"
    return details
