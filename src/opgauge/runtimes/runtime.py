"""The boundary between the judge and a device."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata

import torch

from opgauge.model.job import Environment

Work = Callable[[], object]


class Stopwatch(ABC):
    """Times one piece of work again and again, and may learn about it as it goes."""

    # Set once its times mean less than the runtime's timer promises.
    caveat: str | None = None

    @abstractmethod
    def time(self, prepare: Callable[[], Work]) -> float:
        """Seconds for one call of what `prepare` returns. `prepare` itself is not timed."""


class Runtime(ABC):
    # Where the judge keeps its tensors.
    device: torch.device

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
    with suppress(metadata.PackageNotFoundError):
        details["triton"] = metadata.version("triton")
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        details["triton_interpreter"] = "on"
    return details
