"""The scheduler of a run, which hands each free slot its next job and gets one outcome for every job."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from typing import Any

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome
from opgauge.workers import retry
from opgauge.workers.backlog import Backlog
from opgauge.workers.cancellation import CANCELLED
from opgauge.workers.device_workers import DeviceLost, DeviceWorkers, JobOutcome
from opgauge.workers.retry import Step, WorkerState

log = logging.getLogger(__name__)

# Starting a worker takes seconds on a GPU, so it should get at least this many jobs.
JOBS_WORTH_A_WORKER = 16
# Threads are made only as they are needed, one for each busy slot.
MAX_THREADS = 2**16

# A job's final outcome, and the environment of the device that gave it.
FinalOutcome = tuple[JobOutcome, Environment]
# A change to the pool's state. Any thread may queue one, but only the thread in `outcomes` runs them.
_Event = Callable[[], Iterable[FinalOutcome]]


class _SlotState(Enum):
    """Whether the pool is waiting for a call to a slot."""

    IDLE = auto()
    BUSY = auto()
    # It is judging a job on a device that was emptied for that job.
    BUSY_ALONE = auto()


@dataclass(eq=False)
class _Slot:
    """The pool's record of one slot on one device."""

    device: DeviceWorkers
    number: int
    environment: Environment
    state: _SlotState = _SlotState.IDLE
    worker: WorkerState = WorkerState.STOPPED
    # The last job that it was given, until it has finished with that job's kernel.
    last_job: Job | None = None
    # The jobs that it was given and has not ended.
    open_jobs: set[Job] = field(default_factory=set)
    # Those of them that have been cancelled, and so are never tried again.
    cancelled_jobs: set[Job] = field(default_factory=set)


class Pool:
    """A queue of jobs in front of the workers of one or more devices. It retries the jobs of a device that is lost.

    One thread iterates over `outcomes`, and any thread may call `add`, `drop`, `cancel` and `stop`. The pool's own
    threads end when the caller closes the devices. With `stays_warm`, the pool waits for more jobs when it has none,
    and keeps a fresh worker ready in each idle slot. Without `shares_kernels`, a kernel has one worker at a time.
    """

    def __init__(self, devices: list[DeviceWorkers], *, stays_warm: bool = False, shares_kernels: bool = True) -> None:
        self._devices, self._stays_warm = devices, stays_warm
        self._threads = ThreadPoolExecutor(MAX_THREADS)
        self._events: SimpleQueue[_Event | None] = SimpleQueue()
        least_to_share = JOBS_WORTH_A_WORKER if stays_warm else 0
        self._backlog = Backlog([], least_to_share=least_to_share if shares_kernels else math.inf)
        self._slots: list[_Slot] = []
        self._devices_reopening = 0
        # The jobs that wait for an empty device, and the device that is being emptied for them.
        self._to_run_alone: deque[Job] = deque()
        self._reserved_device: DeviceWorkers | None = None
        # How often each job was on a device that was lost, and how many of each kernel's jobs were blamed for that.
        self._losses: Counter[Job] = Counter()
        self._blamed_jobs: Counter[Kernel] = Counter()

    def open(self) -> list[Environment]:
        """Opens the devices, and returns the distinct environments of those that work."""
        errors = {}
        for device, future in [(device, self._threads.submit(device.open)) for device in self._devices]:
            try:
                self._add_slots(device, *future.result())
            except (OpgaugeError, DeviceLost) as error:
                errors[device.name] = str(error)
                device.close()
        if not self._slots:
            raise OpgaugeError(next(iter(errors.values())))
        for name, cause in errors.items():
            log.warning("%s is not used: %s", name, cause)
        environments = [slot.environment for slot in self._slots if slot.number == 0]
        return [each for at, each in enumerate(environments) if each not in environments[:at]]

    @property
    def worker_count(self) -> int:
        return len(self._slots)

    def add(self, jobs: Iterable[Job]) -> None:
        def adding() -> list[FinalOutcome]:
            self._backlog.add(jobs)
            return []

        self._events.put(adding)

    def drop(self, kernel: Kernel, outcome: Outcome) -> None:
        """Ends with this outcome all of the kernel's jobs that have not started."""
        self._events.put(partial(self._drop, kernel, outcome))

    def cancel(self, kernel: Kernel) -> None:
        """Ends all of the kernel's jobs, and kills the workers that have any. The kernel needs a ticket of its own."""
        self._events.put(partial(self._cancel, kernel))

    def stop(self) -> None:
        """Makes `outcomes` return, even if jobs are left."""
        self._events.put(None)

    def outcomes(self) -> Iterator[FinalOutcome]:
        """Runs the jobs, and yields each as it ends. A slot gets no new job until the caller has taken its last."""
        while True:
            if self._events.empty():
                self._schedule()
                needs_a_device = self._stays_warm or bool(self._backlog or self._to_run_alone)
                if needs_a_device and not (self._slots or self._devices_reopening):
                    raise OpgaugeError("every device has been lost")
                if not needs_a_device and all(slot.state is _SlotState.IDLE for slot in self._slots):
                    return
            if (event := self._events.get()) is None:
                return
            yield from event()

    def _add_slots(self, device: DeviceWorkers, environment: Environment, count: int) -> None:
        self._slots += [_Slot(device, number, environment) for number in range(count)]
        # In this order, a few jobs spread over the devices before they share one.
        self._slots.sort(key=lambda slot: slot.number)
        self._any_environment = environment

    def _schedule(self) -> None:
        """Reserves a device while jobs need an empty one, and gives every idle slot its next piece of work."""
        if self._reserved_device is None:
            if self._to_run_alone and self._slots and (self._stays_warm or not self._backlog):
                self._reserved_device = self._slots[0].device
        elif not (self._to_run_alone or any(slot.state is _SlotState.BUSY_ALONE for slot in self._slots)):
            self._reserved_device = None
        for slot in self._slots:
            if slot.state is _SlotState.IDLE:
                self._give_work(slot)

    def _give_work(self, slot: _Slot) -> None:
        device, is_reserved = slot.device, slot.device is self._reserved_device
        if slot.last_job is not None and (is_reserved or not self._backlog.has(slot.last_job.kernel)):
            self._backlog.leave(slot.last_job.kernel)
            slot.last_job = None
            self._call(slot, partial(device.finish, slot.number))
        elif is_reserved and slot.worker is not WorkerState.STOPPED:
            slot.worker = WorkerState.STOPPED
            self._call(slot, partial(device.stop_worker, slot.number, False))
        elif is_reserved:
            if self._is_empty(device):
                alone = self._to_run_alone.popleft()
                slot.open_jobs, slot.worker = {alone}, WorkerState.USED
                self._call(slot, partial(device.judge_alone, slot.number, alone), _SlotState.BUSY_ALONE)
        elif self._stays_warm and slot.last_job is None and slot.worker is not WorkerState.FRESH:
            slot.worker = WorkerState.FRESH
            self._call(slot, partial(device.stop_worker, slot.number, True))
        elif (job := self._backlog.take(after=slot.last_job)) is not None:
            slot.last_job, slot.worker = job, WorkerState.USED
            slot.open_jobs.add(job)
            self._call(slot, partial(device.judge, slot.number, job))

    def _is_empty(self, device: DeviceWorkers) -> bool:
        own = (slot for slot in self._slots if slot.device is device)
        return all(slot.state is _SlotState.IDLE and slot.worker is WorkerState.STOPPED for slot in own)

    def _call(
        self, slot: _Slot, work: Callable[[], list[JobOutcome] | None], state: _SlotState = _SlotState.BUSY
    ) -> None:
        slot.state = state
        self._in_background(work, then=partial(self._on_call_ended, slot))

    def _in_background(self, work: Callable[[], Any], then: Callable[[Future[Any]], Iterable[FinalOutcome]]) -> None:
        self._threads.submit(work).add_done_callback(lambda future: self._events.put(partial(then, future)))

    def _on_call_ended(self, slot: _Slot, future: Future[list[JobOutcome] | None]) -> Iterator[FinalOutcome]:
        try:
            ended = future.result() or []
        except DeviceLost as loss:
            yield from self._on_device_lost(slot, loss)
            return
        slot.state = _SlotState.IDLE
        for each in ended:
            slot.open_jobs.remove(each.job)
            if each.job in slot.cancelled_jobs:
                yield self._end_cancelled(slot, each.job)
            elif each.next_step is Step.RETRY_ON_EMPTY_DEVICE:
                self._to_run_alone.append(each.job)
            else:
                self._losses.pop(each.job, None)
                yield each, slot.environment

    def _on_device_lost(self, failed: _Slot, loss: DeviceLost) -> Iterator[FinalOutcome]:
        """Removes this slot and the device's idle ones. Each busy slot comes here in turn, and the last reopens it."""
        device = failed.device
        gone = [failed, *(slot for slot in self._slots if slot.device is device and slot.state is _SlotState.IDLE)]
        self._slots = [slot for slot in self._slots if slot not in gone]
        if self._reserved_device is device:
            self._reserved_device = None
        for slot in gone:
            if slot.last_job is not None:
                self._backlog.leave(slot.last_job.kernel)
            for job in slot.open_jobs:
                if job in slot.cancelled_jobs:
                    yield self._end_cancelled(slot, job)
                    continue
                self._losses[job] += 1
                match retry.after_device_loss(self._losses[job], was_alone=slot.state is _SlotState.BUSY_ALONE):
                    case Step.RETRY_ANYWHERE:
                        self._backlog.add([job])
                    case Step.RETRY_ON_EMPTY_DEVICE:
                        self._to_run_alone.append(job)
                    case Step.BLAME_FOR_LOST_DEVICE:
                        yield from self._blame_for_loss(job, slot.environment)
        if not any(slot.device is device for slot in self._slots):
            log.warning("%s was lost, so its jobs will run again: %s", device.name, loss)
            self._devices_reopening += 1
            self._in_background(device.open, then=partial(self._on_reopened, device))

    def _blame_for_loss(self, job: Job, environment: Environment) -> Iterator[FinalOutcome]:
        message = f"its device was lost each of the {self._losses.pop(job)} times that it ran, the last time alone"
        yield JobOutcome(job, Outcome(status="crashed", message=message), job.case.args), environment
        self._blamed_jobs[job.kernel] += 1
        if self._blamed_jobs[job.kernel] >= retry.MAX_BLAMED_JOBS:
            others = f"{retry.MAX_BLAMED_JOBS} other jobs of this kernel"
            message = f"not tried again, since {others} each took a device down"
            yield from self._drop(job.kernel, Outcome(status="crashed", message=message))

    def _on_reopened(self, device: DeviceWorkers, future: Future[tuple[Environment, int]]) -> list[FinalOutcome]:
        self._devices_reopening -= 1
        try:
            self._add_slots(device, *future.result())
        except (OpgaugeError, DeviceLost) as error:
            log.warning("%s is no longer used: %s", device.name, error)
        return []

    def _cancel(self, kernel: Kernel) -> list[FinalOutcome]:
        for slot in self._slots:
            if jobs := {job for job in slot.open_jobs if job.kernel == kernel} - slot.cancelled_jobs:
                slot.cancelled_jobs |= jobs
                # If the device has been lost, the slot's own call finds that out.
                self._threads.submit(slot.device.cancel, slot.number, kernel.ticket)
        return self._drop(kernel, CANCELLED)

    def _end_cancelled(self, slot: _Slot, job: Job) -> FinalOutcome:
        slot.cancelled_jobs.remove(job)
        self._losses.pop(job, None)
        return JobOutcome(job, CANCELLED, job.case.args), slot.environment

    def _drop(self, kernel: Kernel, outcome: Outcome) -> list[FinalOutcome]:
        jobs = [*self._backlog.drop(kernel), *(job for job in self._to_run_alone if job.kernel == kernel)]
        self._to_run_alone = deque(job for job in self._to_run_alone if job.kernel != kernel)
        return [(JobOutcome(job, outcome, job.case.args), self._any_environment) for job in jobs]
