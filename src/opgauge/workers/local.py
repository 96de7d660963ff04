"""The workers of a device on this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opgauge.host.limits import HostLimits
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job
from opgauge.workers.device_workers import JobOutcome
from opgauge.workers.options import MAX_DEFAULT_WORKERS, WorkerOptions
from opgauge.workers.process import WorkerProcess, worker_variables
from opgauge.workers.protocol import Setup
from opgauge.workers.supervisor import Supervisor

# The host memory that one worker needs, with CUDA's libraries loaded.
WORKER_BYTES = 3 * 2**30
NVIDIA_DRIVER = Path("/dev/nvidiactl")


class LocalWorkers:
    """The `DeviceWorkers` of a device on this machine, with one supervisor for each slot.

    `gpu` names the device as CUDA_VISIBLE_DEVICES does. `devices_on_host` is the number of devices whose workers
    divide this machine's cores and memory. What workers print goes to files in the folder `logs`, which have `label`
    in their names. Without that folder it is not kept.
    """

    def __init__(
        self,
        worker_options: WorkerOptions,
        *,
        logs: Path | None = None,
        label: str = "",
        gpu: str | None = None,
        devices_on_host: int = 1,
    ) -> None:
        self.name = "this machine" if gpu is None else f"GPU {gpu}"
        self._worker_options = worker_options
        self._supervisors: list[Supervisor] = []
        suitable = _default_workers(worker_options, devices_on_host)
        workers = worker_options.workers or max(suitable, worker_options.least_workers)
        preloads = worker_options.expects_triton and _may_use_cuda(worker_options)
        variables = {os.fsencode(name): os.fsencode(value) for name, value in worker_variables().items()}
        try:
            with _errors_named(logs):
                self._scratch = tempfile.TemporaryDirectory(prefix="opgauge-", ignore_cleanup_errors=True)
                scratch = Path(self._scratch.name)
                setup = Setup(
                    device=worker_options.device,
                    gpu=gpu,
                    workers=workers,
                    is_exact=worker_options.workers is not None or suitable < workers,
                    method=worker_options.method,
                    lock=str(scratch / "device"),
                    environment=variables if worker_options.sandbox else {},
                )
                # All the launchers import torch at once. `open` closes those that the device has no room for.
                for number in range(workers):
                    log = logs and logs / f"worker-{label}{number}.log"
                    process = WorkerProcess(
                        log, worker_options.device, sandbox=worker_options.sandbox, preloads_triton=preloads
                    )
                    self._supervisors.append(Supervisor(process, setup, worker_options.timeout, scratch / str(number)))
        except OpgaugeError:
            _close(self._supervisors)
            raise

    def open(self) -> tuple[Environment, int]:
        ready = self._supervisors[0].ready()
        _close(self._supervisors[ready.workers :])
        del self._supervisors[ready.workers :]
        for supervisor in self._supervisors:
            supervisor.set_worker_count(ready.workers)
        self._worker_options.warn_if_lowered(self.name, ready.workers)
        return ready.environment, ready.workers

    def judge(self, slot: int, job: Job) -> list[JobOutcome]:
        with _errors_named(None):
            return self._supervisors[slot].judge(job)

    def judge_alone(self, slot: int, job: Job) -> list[JobOutcome]:
        with _errors_named(None):
            return self._supervisors[slot].judge_alone(job)

    def finish(self, slot: int) -> list[JobOutcome]:
        with _errors_named(None):
            return self._supervisors[slot].finish()

    def cancel(self, slot: int, ticket: int) -> None:
        self._supervisors[slot].cancel(ticket)

    def stop_worker(self, slot: int, renew: bool) -> None:
        with _errors_named(None):
            self._supervisors[slot].stop_worker(renew=renew)

    def close(self) -> None:
        _close(self._supervisors)
        self._scratch.cleanup()


def _may_use_cuda(worker_options: WorkerOptions) -> bool:
    return worker_options.device in (None, "cuda") and NVIDIA_DRIVER.exists()


def _default_workers(worker_options: WorkerOptions, devices_on_host: int) -> int:
    """How many workers the host can give one device. The first of them may lower that to suit the device itself."""
    if not _may_use_cuda(worker_options):
        return 1
    host = HostLimits()
    in_all = min(host.cores(), host.free_bytes() // WORKER_BYTES, worker_options.worthwhile_workers)
    return max(min(in_all // devices_on_host, MAX_DEFAULT_WORKERS), 1)


def _close(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.interrupt()
    for supervisor in supervisors:
        supervisor.close()


@contextmanager
def _errors_named(folder: Path | None) -> Iterator[None]:
    """Turns an error of the system, such as a full disk, into a message that names its place."""
    try:
        yield
    except OSError as error:
        place = error.filename or folder or "this machine"
        raise OpgaugeError(f"{place}: cannot start a worker: {error.strerror or error}") from None
