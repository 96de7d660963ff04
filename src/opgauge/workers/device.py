"""The workers of one device, wherever that is."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job
from opgauge.workers.process import WorkerProcess
from opgauge.workers.protocol import Setup
from opgauge.workers.supervisor import Judged, Supervisor

DEVICES = ("cpu", "cuda", "webgpu")
DEFAULT_TIMEOUT_S = 120.0
# The longest wait that the system's poll takes is 24 days.
MAX_TIMEOUT_S = 1e6
MAX_WORKERS = 256
# With more, a GPU spends its time switching between them.
MOST_USUAL_WORKERS = 16
# What one needs on the host, with CUDA's libraries loaded.
WORKER_BYTES = 3 * 2**30


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """How every crew of a pool works."""

    # None is the best there is.
    device: str | None
    # On each device. None leaves it to the device, which takes no more than `worthwhile_workers`.
    workers: int | None
    timeout: float
    warm_cache: bool
    worthwhile_workers: int = MOST_USUAL_WORKERS

    def __post_init__(self) -> None:
        if self.device not in (None, *DEVICES):
            raise OpgaugeError(f"the device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if not 0 < self.timeout <= MAX_TIMEOUT_S:
            raise OpgaugeError(f"the timeout must be over 0 and at most {MAX_TIMEOUT_S:,.0f} seconds")
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise OpgaugeError(f"the number of workers must be from 1 to {MAX_WORKERS}")


class DeviceLost(Exception):
    """Its machine, or the process that holds it, is gone."""


class DeviceWorkers(Protocol):
    """Seats may be called side by side. Any call may raise DeviceLost, after which `open` may bring it back."""

    name: str

    def open(self) -> tuple[Environment, int]:
        """Waits until the device is known. Gives the number of seats too."""

    def judge(self, seat: int, job: Job) -> list[Judged]: ...

    def finish(self, seat: int) -> list[Judged]: ...

    def retire(self, seat: int, renew: bool) -> None:
        """Ends the seat's worker, and with `renew` gets a fresh one ready."""

    def close(self) -> None:
        """Safe while other threads are in a call, which then ends."""


class LocalWorkers:
    """`gpu` is one entry of CUDA_VISIBLE_DEVICES, and `neighbours` how many crews share this machine's cores.

    Logs go in `logs`, with `label` in their names. Without that folder each is kept only while its worker lives.
    """

    def __init__(
        self,
        worker_options: WorkerOptions,
        *,
        logs: Path | None = None,
        label: str = "",
        gpu: str | None = None,
        neighbours: int = 1,
    ) -> None:
        self.name = "this machine" if gpu is None else f"GPU {gpu}"
        self._supervisors: list[Supervisor] = []
        workers = worker_options.workers or _usual_workers(worker_options, neighbours)
        try:
            with _errors_named(logs):
                self._scratch = tempfile.TemporaryDirectory(prefix="opgauge-", ignore_cleanup_errors=True)
                scratch = Path(self._scratch.name)
                setup = Setup(
                    device=worker_options.device,
                    gpu=gpu,
                    workers=workers,
                    is_exact=worker_options.workers is not None,
                    warm_cache=worker_options.warm_cache,
                    lock=str(scratch / "device"),
                )
                # They all import torch at once, before any has seen the device.
                for number in range(workers):
                    process = WorkerProcess((logs or scratch) / f"worker-{label}{number}.log", keeps_log=bool(logs))
                    self._supervisors.append(Supervisor(process, setup, worker_options.timeout, scratch / str(number)))
        except OpgaugeError:
            _close(self._supervisors)
            raise

    def open(self) -> tuple[Environment, int]:
        ready = self._supervisors[0].ready()
        _close(self._supervisors[ready.workers :])
        del self._supervisors[ready.workers :]
        for supervisor in self._supervisors:
            supervisor.join(ready.workers)
        return ready.environment, ready.workers

    def judge(self, seat: int, job: Job) -> list[Judged]:
        with _errors_named(None):
            return self._supervisors[seat].judge(job)

    def finish(self, seat: int) -> list[Judged]:
        with _errors_named(None):
            return self._supervisors[seat].finish()

    def retire(self, seat: int, renew: bool) -> None:
        with _errors_named(None):
            self._supervisors[seat].retire(renew=renew)

    def close(self) -> None:
        _close(self._supervisors)
        self._scratch.cleanup()


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. The parent of a run cannot ask torch."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in chosen.split(",")]
        # CUDA reads up to the first entry that names nothing.
        return names[: next((at for at, name in enumerate(names) if not name or name.startswith("-")), None)]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return [str(number) for number, _ in enumerate(listed.stdout.split())]


def _usual_workers(worker_options: WorkerOptions, neighbours: int) -> int:
    if worker_options.device not in (None, "cuda") or not Path("/dev/nvidiactl").exists():
        return 1
    cores, room = len(psutil.Process().cpu_affinity() or ()), psutil.virtual_memory().available // WORKER_BYTES
    return max(min(min(cores, room, worker_options.worthwhile_workers) // neighbours, MOST_USUAL_WORKERS), 1)


def _close(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.interrupt()
    for supervisor in supervisors:
        supervisor.close()


@contextmanager
def _errors_named(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or folder or "this machine"
        raise OpgaugeError(f"{place}: cannot start a worker: {error.strerror or error}") from None
