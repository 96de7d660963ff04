"""The interfaces that a device implements for the judge: a runtime, and the stopwatch that times work on it."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opgauge.records.job import Environment

Work = Callable[[], object]

# New memory is filled with these bytes in a kernel's first and second checked calls, so that an unwritten output
# shows. 0xFF is NaN in every common float, and 0x7F catches an unwritten integer whose right value is -1.
POISON_BYTES = (0xFF, 0x7F)


class Reading(NamedTuple):
    """The measurement of one timed call."""

    # Its seconds, or a function that waits for the device and gives them.
    time: float | Callable[[], float]
    # A function that returns the call's outputs.
    outputs: Work
    # How long the host took to launch the work, on a device where that is not part of `seconds`.
    host_s: float | None = None
    # False if the time is spoiled, so that the work must be timed again.
    counts: bool = True

    @property
    def seconds(self) -> float:
        """It is quicker to take several readings before asking any of them."""
        return self.time() if callable(self.time) else self.time

    def without_outputs(self) -> "Reading":
        return Reading(self.time, lambda: None, self.host_s, self.counts)


class Staged(ABC):
    """A function with preparation that must not be timed, as a backward pass has in the forward one."""

    @abstractmethod
    def stage(self, positional: list[Any], keyword: Mapping[str, Any]) -> Work:
        """Prepares one call, and returns the rest of it."""

    def __call__(self, /, *positional: Any, **keyword: Any) -> Any:
        return self.stage(list(positional), keyword)()


class Stopwatch(ABC):
    """A timer for repeated samples of one piece of work. It may adapt to that work from one sample to the next."""

    # A warning for the user, set if this work cannot be timed as exactly as the runtime's timer promises.
    caveat: str | None = None

    @abstractmethod
    def time(self, prepare: Callable[[], Work]) -> Reading:
        """Times the work that `prepare` returns, again if a reading does not count. `prepare` itself is not timed."""

    def attempt(self, prepare: Callable[[], Work]) -> Reading:
        """The same as `time`, but it never calls the work again, for a caller that must see every call's outputs."""
        return self.time(prepare)


class Graph(ABC):
    """A recording of what one call launches, which runs again on whatever values are then at the same addresses.

    Each `stage` that it is given prepares a call, and returns the rest of it.
    """

    @abstractmethod
    def warm_up(self, stage: Callable[[], Work]) -> None:
        """Makes the call once as it will be captured, so that it can set up whatever it needs."""

    @abstractmethod
    def capture(self, stage: Callable[[], Work], *, has_preparation: bool) -> None:
        """Records the call without running it. If it `has_preparation`, what `stage` launches is recorded apart."""

    @abstractmethod
    def stage(self) -> Work:
        """Replays the preparation. The work that it returns replays the call, and gives the captured outputs."""


class Runtime(ABC):
    """One device, as the judge sees it: where tensors live, how work is run and timed, and how fast it can go."""

    # The value of --device that chooses it.
    name: str
    # Where the judge keeps its tensors.
    device: torch.device
    # An id that no other device on the machine has. Separate runs take turns on a device that has one.
    serial: str | None = None
    # Whether only one process at a time may use the device.
    is_exclusive = False
    # Whether its language promises to carry NaN and infinity through arithmetic.
    keeps_non_finite = True
    # Whether work is launched on a device with a clock of its own.
    launches = True
    # Whether the judge's tensors are on such a device, so that each value that it reads leaves the device idle.
    has_slow_waits = False
    # Whether a user's kernel has been loaded beside it. A built-in peer is not suspected of tricks.
    has_user_kernel = False
    # Whether timed calls are replays of a graph.
    replays = False
    # How far its timer's median for one short kernel moves from run to run.
    resolution_s = 0.0
    # A warning for each timed result, if the device could not have its usual timer.
    timer_warning: str | None = None
    # Whether other workers may be holding some of its memory, so that a job that lacks room will get another try.
    has_contention = False

    @abstractmethod
    def environment(self) -> Environment:
        """The hardware, the timer and the software versions that a result from this device depends on."""

    @abstractmethod
    def stopwatch(self) -> Stopwatch:
        """A stopwatch for one piece of work."""

    def rest_timer(self) -> None:  # noqa: B027
        """Ends whatever the stopwatches do that slows other work. Their readings must have been asked for by then."""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more memory this process can use for tensors."""

    def spare_host_bytes(self) -> int:
        """How much of the host's memory a case may use as a last resort. There is none if that is the device's too."""
        return 0

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all the work that was started, and raises if any of it faulted."""

    def is_usable(self) -> bool:
        """Whether the device still works. After a fault, such as an illegal address, it does not."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def known_fault(self) -> str | None:
        """Names a fault of the device itself, if one may have made the kernel's last call go wrong."""
        return None

    def graph(self) -> Graph:
        """An empty graph, on a runtime that `replays`."""
        raise NotImplementedError

    def watch_for_disturbances(self, roster: Path, pids: Collection[int]) -> None:  # noqa: B027
        """Makes `disturbances` work. `pids` are the worker's processes, and every worker lists its own in `roster`."""

    def disturbances(self, sampled_s: float) -> dict[str, str]:
        """By kind, warnings of what else may have changed the times of the latest samples, which took this long."""
        return {}

    def is_busy_elsewhere(self) -> bool:
        """Whether another process has work running on the device. Only a GPU can run any for a stopped process."""
        return False

    def hold_until(self, word: torch.Tensor, value: int) -> None:
        """On a runtime that `launches`, keeps later work from starting until an int32 has this value."""
        raise NotImplementedError

    def room_for_workers(self) -> int:
        """How many workers are worth putting on the device, if the host has enough cores for them."""
        return 1

    def release_memory(self, *, keeping_bytes: int) -> None:  # noqa: B027
        """Gives cached memory back if there is more than `keeping_bytes`, so that other workers can have it."""

    @contextmanager
    def noticing_timers(self, notice: Callable[[], None]) -> Iterator[None]:
        """Calls `notice` before a kernel times something on the device, as an autotuner does."""
        yield

    @contextmanager
    def delaying_side_work(self) -> Iterator[Collection[object]]:
        """Delays each stream that a kernel uses besides the caller's, to expose a missing wait, and yields them."""
        yield ()

    def outlasts_caller(self, streams: Collection[object]) -> bool:
        """Waits for the caller's stream, and says whether one of those delayed streams is still working."""
        return False

    def stage(self, kernel: Callable[..., Any], positional: list[Any], keyword: dict[str, Any]) -> Work:
        """Prepares a call of the kernel, untimed. The work that it returns makes the call and gives tensors back."""
        if isinstance(kernel, Staged):
            return kernel.stage(positional, keyword)
        return partial(kernel, *positional, **keyword)

    def peak_bytes(self, work: Work) -> int | None:
        """Runs the work, and gives the most memory that it held at once. None if this device cannot tell."""
        return None

    def stream(self, nbytes: int, *, reads: bool) -> Work:
        """Work that measures memory bandwidth. It reads half of `nbytes` and writes the rest, or else only writes."""
        if not reads:
            target = torch.empty(-(-nbytes // 4), dtype=torch.int32, device=self.device)
            return lambda: target.fill_(0x5A5A5A5A)
        source = torch.arange(-(-nbytes // 16), dtype=torch.int64, device=self.device).view(torch.int32)
        target = torch.empty_like(source)
        return lambda: torch.bitwise_not(source, out=target)

    def working_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        """The dtypes in which a kernel might multiply matrices of `dtype`. Half precision may be emulated, and slow."""
        return [dtype, torch.float32] if dtype.itemsize < 4 else [dtype]

    def product(self, size: int, dtype: torch.dtype, *, as_convolution: bool) -> tuple[Work, int]:
        """Work that measures arithmetic throughput, and its FLOPs. It does as much as a square product of `size`."""
        generator = torch.Generator(self.device).manual_seed(0)
        # Zeros would run faster than real data.
        left, right, out = torch.randn(3, size, size, dtype=dtype, device=self.device, generator=generator)
        return lambda: torch.mm(left, right.T, out=out), 2 * size**3


def software_details() -> dict[str, str]:
    """The versions and switches that belong in every runtime's environment."""
    details = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "onnx", "onnxruntime"):
        with suppress(metadata.PackageNotFoundError):
            details[package] = metadata.version(package)
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        details["triton_interpreter"] = "on"
    return details
