"""Which job a free worker gets next."""

from collections import Counter, deque
from collections.abc import Iterable

from opgauge.model.job import Job, Kernel


class Backlog:
    """A worker keeps to one kernel while it has jobs, since another kernel needs a fresh process.

    A kernel's jobs go operator by operator. Timing waits for the slowest of the checks that run together, and
    checks of one operator take about as long as each other.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        grouped: dict[Kernel, dict[tuple[bool, str], list[Job]]] = {}
        for job in jobs:
            grouped.setdefault(job.kernel, {}).setdefault((job.edge is None, job.case.op), []).append(job)
        self._queues = {
            kernel: deque(job for group in groups.values() for job in group) for kernel, groups in grouped.items()
        }
        self._unstarted = deque(self._queues)
        self._workers: Counter[Kernel] = Counter()

    def take(self, *, after: Job | None) -> Job | None:
        """`after` is the worker's last job. A worker that changes kernel starts a new one, or helps the busiest."""
        if not self._queues:
            return None
        if after is not None and after.kernel in self._queues:
            kernel = after.kernel
        else:
            kernel = self._unstarted.popleft() if self._unstarted else max(self._queues, key=self._jobs_each)
            self._workers[kernel] += 1
        job = self._queues[kernel].popleft()
        if not self._queues[kernel]:
            del self._queues[kernel]
        return job

    def _jobs_each(self, kernel: Kernel) -> float:
        return len(self._queues[kernel]) / (self._workers[kernel] + 1)
