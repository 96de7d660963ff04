"""Places supervisors on this machine, and hands each its next job."""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self

from opgauge.model.job import Environment, Job
from opgauge.model.result import Outcome
from opgauge.workers.process import WorkerProcess
from opgauge.workers.protocol import Setup
from opgauge.workers.supervisor import Supervisor


class Pool:
    """A context manager: no worker outlives it. Logs and the device's lock go in `folder`."""

    def __init__(self, folder: Path, *, device: str | None, workers: int, timeout_s: float) -> None:
        setup = Setup(device=device, workers=workers, lock=str(folder.absolute() / "device.lock"))
        self._threads = ThreadPoolExecutor(workers)
        self._supervisors = [
            Supervisor(WorkerProcess(folder / f"worker-{number}.log"), setup, timeout_s) for number in range(workers)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for supervisor in self._supervisors:
            supervisor.close()
        self._threads.shutdown()

    def environment(self) -> Environment:
        return self._supervisors[0].environment()

    def judge(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Outcome, str]]:
        """A worker gets its next job only once the caller has taken its last outcome."""
        waiting = iter(jobs)
        running: dict[Future[tuple[Outcome, str]], tuple[Supervisor, Job]] = {}

        def assign(supervisor: Supervisor) -> None:
            if (job := next(waiting, None)) is not None:
                running[self._threads.submit(supervisor.judge, job)] = (supervisor, job)

        for supervisor in self._supervisors:
            assign(supervisor)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                supervisor, job = running.pop(future)
                yield job, *future.result()
                assign(supervisor)
