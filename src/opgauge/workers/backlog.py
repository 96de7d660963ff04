"""The queue of jobs that have not started, which chooses the next job for a free worker."""

from collections import Counter, deque
from collections.abc import Iterable

from opgauge.records.job import Job
from opgauge.records.kernel import Kernel


class Backlog:
    """The jobs that have not started, in one queue for each kernel. A package's variants and settings share one.

    A worker keeps to one kernel while that has jobs, since another kernel needs a fresh process. It joins other
    workers on a kernel only if each of them would then have `least_to_share` jobs.

    A kernel's jobs are grouped by operator. Timing waits for the slowest of the checks that run together, and the
    checks of one operator take about as long as each other.
    """

    def __init__(self, jobs: Iterable[Job], *, least_to_share: float = 0) -> None:
        self._least_to_share = least_to_share
        self._queues: dict[Kernel, deque[Job]] = {}
        # Kernels that have jobs and no worker, the oldest first.
        self._unserved: deque[Kernel] = deque()
        self._workers: Counter[Kernel] = Counter()
        self._weights: Counter[Kernel] = Counter()
        self.add(jobs)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, jobs: Iterable[Job]) -> None:
        grouped: dict[Kernel, dict[tuple[bool, str], list[Job]]] = {}
        for job in jobs:
            grouped.setdefault(job.kernel.unpinned, {}).setdefault((job.edge is None, job.case.op), []).append(job)
            self._weights[job.kernel.unpinned] += job.weight
        for kernel, groups in grouped.items():
            if kernel not in self._queues and kernel not in self._workers:
                self._unserved.append(kernel)
            self._queues.setdefault(kernel, deque()).extend(job for group in groups.values() for job in group)

    def has(self, kernel: Kernel) -> bool:
        return kernel.unpinned in self._queues

    def take(self, *, after: Job | None) -> Job | None:
        """The next job for a worker whose last job was `after`, or None if there is none for it.

        When its kernel has no jobs left, a worker takes a kernel that has no worker, or else helps the busiest.
        """
        if not self._queues:
            return None
        if after is not None and self.has(after.kernel):
            kernel = after.kernel.unpinned
        else:
            kernel = self._unserved.popleft() if self._unserved else max(self._queues, key=self._jobs_each)
            if kernel in self._workers and self._jobs_each(kernel) < self._least_to_share:
                return None
            self._workers[kernel] += 1
        job = self._queues[kernel].popleft()
        self._weights[kernel] -= job.weight
        if not self._queues[kernel]:
            del self._queues[kernel], self._weights[kernel]
        return job

    def leave(self, kernel: Kernel) -> None:
        """Notes that one of the kernel's workers will take no more of its jobs."""
        kernel = kernel.unpinned
        self._workers[kernel] -= 1
        if not self._workers[kernel]:
            del self._workers[kernel]
            if kernel in self._queues:
                self._unserved.appendleft(kernel)

    def drop(self, kernel: Kernel) -> Iterable[Job]:
        """Removes all of the kernel's jobs, and returns them."""
        shared = kernel.unpinned
        if shared in self._queues and shared not in self._workers:
            self._unserved.remove(shared)
        del self._weights[shared]
        jobs = self._queues.pop(shared, ())
        self.add(job for job in jobs if job.kernel != kernel)
        return [job for job in jobs if job.kernel == kernel]

    def _jobs_each(self, kernel: Kernel) -> float:
        """How many plain jobs' work each of the kernel's workers would have if one more joined them."""
        return self._weights[kernel] / (self._workers[kernel] + 1)
