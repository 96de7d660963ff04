"""Places supervisors on this machine, and hands each its next job."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self

import psutil

from opgauge.model.job import Environment, Job
from opgauge.workers.backlog import Backlog
from opgauge.workers.process import WorkerProcess
from opgauge.workers.protocol import Setup
from opgauge.workers.supervisor import Judged, Supervisor

# Starting a worker takes seconds, so unless the user gives their number, each must have this many jobs.
JOBS_WORTH_A_WORKER = 16
# With more, a GPU spends its time switching between them.
MOST_USUAL_WORKERS = 16
# What one needs on the host, with CUDA's libraries loaded.
WORKER_BYTES = 3 * 2**30


def usual_workers(device: str | None, jobs: int) -> int:
    """The most that could help. They all start at once, before any has seen the device."""
    if device not in (None, "cuda") or not Path("/dev/nvidiactl").exists():
        return 1
    cores, room = len(psutil.Process().cpu_affinity() or ()), psutil.virtual_memory().available // WORKER_BYTES
    return max(min(cores, room, jobs // JOBS_WORTH_A_WORKER, MOST_USUAL_WORKERS), 1)


class Pool:
    """A context manager: no worker outlives it. Logs go in `folder`."""

    def __init__(self, folder: Path, setup: Setup, timeout_s: float) -> None:
        self._threads = ThreadPoolExecutor(setup.workers)
        self._supervisors = [
            Supervisor(WorkerProcess(folder / f"worker-{number}.log"), setup, timeout_s)
            for number in range(setup.workers)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._supervisors)
        self._threads.shutdown()

    def environment(self) -> Environment:
        ready = self._supervisors[0].ready()
        _close(self._supervisors[ready.workers :])
        del self._supervisors[ready.workers :]
        for supervisor in self._supervisors:
            supervisor.join(ready.workers)
        return ready.environment

    def judge(self, jobs: Sequence[Job]) -> Iterator[Judged]:
        """After `environment`. Jobs that ran short of memory are tried again at the end, on an empty device."""
        crowded = []
        for judged in self._side_by_side(jobs):
            if judged.crowded:
                crowded.append(judged.job)
            else:
                yield judged
        for supervisor in self._supervisors if crowded else ():
            supervisor.retire()
        for job in crowded:
            yield from self._supervisors[0].judge(job) + self._supervisors[0].finish()

    def _side_by_side(self, jobs: Sequence[Job]) -> Iterator[Judged]:
        """A worker gets its next job only once the caller has taken its last outcomes."""
        backlog = Backlog(jobs)
        running: dict[Future[list[Judged]], tuple[Supervisor, Job | None]] = {}

        def assign(supervisor: Supervisor, last: Job | None) -> None:
            job = backlog.take(after=last)
            future = self._threads.submit(lambda: supervisor.finish() if job is None else supervisor.judge(job))
            running[future] = (supervisor, job)

        for supervisor in self._supervisors:
            assign(supervisor, None)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                supervisor, job = running.pop(future)
                yield from future.result()
                if job is not None:
                    assign(supervisor, job)


def _close(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.interrupt()
    for supervisor in supervisors:
        supervisor.close()
