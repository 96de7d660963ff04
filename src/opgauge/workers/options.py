"""The user's options for worker processes, with their defaults and limits."""

import logging
from dataclasses import dataclass

from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import DEVICES
from opgauge.records.timers import TimingMethod

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_S = 120.0
# The longest wait that the system's poll takes is 24 days.
MAX_TIMEOUT_S = 1e6
MAX_WORKERS = 256
# With more workers than this, a GPU spends its time switching between them.
MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The options that apply to the workers of every device in a pool. Values out of range raise OpgaugeError."""

    # None means CUDA if there is a GPU, and otherwise the CPU.
    device: str | None
    # The number of workers on each device. None means as many as suit the machine, up to `worthwhile_workers`.
    workers: int | None
    # How many seconds a kernel's import, or one call of it, may take.
    timeout: float
    # Whether timed calls on a GPU find its L2 cache as the call before left it.
    warm_cache: bool
    # On CUDA: the timer, if not the default one, and whether to time the replays of a graph.
    timer: str | None = None
    cuda_graph: bool = False
    # Whether users' kernels run in a confined child.
    sandbox: bool = False
    # How many workers the run has enough jobs for.
    worthwhile_workers: int = MAX_DEFAULT_WORKERS
    # How many a device gets by default, even if fewer would suit the machine.
    least_workers: int = 1
    # Whether kernels are likely to import Triton, which is then worth loading once for all of a slot's workers.
    expects_triton: bool = False

    def __post_init__(self) -> None:
        if self.device not in (None, *DEVICES):
            raise OpgaugeError(f"the device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if not 0 < self.timeout <= MAX_TIMEOUT_S:
            raise OpgaugeError(f"the timeout must be over 0 and at most {MAX_TIMEOUT_S:,.0f} seconds")
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise OpgaugeError(f"the number of workers must be from 1 to {MAX_WORKERS}")
        self.method.require_device(self.device or "cuda")
        if self.cuda_graph and self.sandbox:
            raise OpgaugeError("--cuda-graph does not work with --sandbox, where a call's inputs have no fixed address")

    @property
    def method(self) -> TimingMethod:
        return TimingMethod(timer=self.timer, warm_cache=self.warm_cache, cuda_graph=self.cuda_graph)

    def warn_if_lowered(self, device_name: str, workers: int) -> None:
        """Tells the user why a device has fewer workers than they asked for, which only its compute mode can cause."""
        if self.workers is not None and workers < self.workers:
            log.warning(
                "%s is in exclusive-process compute mode, so it gets one worker and not %d", device_name, self.workers
            )
