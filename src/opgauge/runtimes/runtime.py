"""The boundary between the judge and a device."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from typing import Any

import torch

from opgauge.model.job import Environment

Work = Callable[[], object]

# What new memory holds in a kernel's first checked call, and in its second. 0xFF is NaN in every common
# float; 0x7F covers an integer that should be -1.
POISON_BYTES = (0xFF, 0x7F)


class Stopwatch(ABC):
    """Times one piece of work again and again, and may learn about it as it goes."""

    # Set once its times mean less than the runtime's timer promises.
    caveat: str | None = None

    @abstractmethod
    def time(self, prepare: Callable[[], Work]) -> tuple[float, Work]:
        """Seconds for one call of what `prepare` returns, and a way to get its outputs. `prepare` is not timed."""


class Runtime(ABC):
    # As --device names it.
    name: str
    # Where the judge keeps its tensors.
    device: torch.device
    # A fault of the device itself that can make a right kernel look wrong.
    known_fault: str | None = None
    # Whether its language promises to carry NaN and infinity through arithmetic.
    keeps_non_finite = True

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

    def release_memory(self) -> None:  # noqa: B027
        """Gives cached memory back, so that other workers can have it."""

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


def software_details() -> dict[str, str]:
    details = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "onnx", "onnxruntime"):
        with suppress(metadata.PackageNotFoundError):
            details[package] = metadata.version(package)
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        details["triton_interpreter"] = "on"
    return details
