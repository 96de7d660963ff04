"""Hands each free worker its next job, and gets one outcome for each job even when a device is lost."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job, Kernel
from opgauge.records.result import Outcome
from opgauge.workers.backlog import Backlog
from opgauge.workers.device import DeviceLost, DeviceWorkers
from opgauge.workers.supervisor import Judged

log = logging.getLogger(__name__)

# Starting a worker takes seconds on a GPU, so it should get this many jobs.
JOBS_WORTH_A_WORKER = 16
# A job that was on a lost device this often is next tried on an empty one, where no other can be to blame.
LOSSES_IN_COMPANY = 2
# Once this many of a kernel's jobs have each taken an empty device down, its others are not tried.
LOSSES_ALONE = 2
# Threads are made as they are needed, one for each busy seat.
MOST_THREADS = 2**16

Placed = tuple[Judged, Environment]
Event = Callable[[], Iterable[Placed]]


@dataclass(eq=False)
class _Seat:
    crew: DeviceWorkers
    number: int
    environment: Environment
    is_busy: bool = False
    # Its last job, until it has finished with that kernel.
    last: Job | None = None
    # Jobs that it has been given and has not ended.
    given: set[Job] = field(default_factory=set)
    # A fresh one is ready, and has run no kernel.
    worker: Literal["fresh", "used", "none"] = "none"
    is_alone: bool = False


class Pool:
    """One thread takes its `outcomes`; any may `add`, `drop` and `stop`. Closing the crews ends its threads.

    One that `stays_warm` waits for more jobs when it has none, and keeps a fresh worker ready in each idle seat.
    """

    def __init__(self, crews: list[DeviceWorkers], *, stays_warm: bool = False) -> None:
        self._crews, self._stays_warm = crews, stays_warm
        self._threads = ThreadPoolExecutor(MOST_THREADS)
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._backlog = Backlog([], least_to_share=JOBS_WORTH_A_WORKER if stays_warm else 0)
        self._seats: list[_Seat] = []
        self._reopening = 0
        # Jobs for an empty device, and the crew that is being emptied for them.
        self._solitary: deque[Job] = deque()
        self._emptied: DeviceWorkers | None = None
        self._losses: Counter[Job] = Counter()
        self._losses_alone: Counter[Kernel] = Counter()

    def open(self) -> list[Environment]:
        """The distinct environments of the devices that work."""
        errors = {}
        for crew, future in [(crew, self._threads.submit(crew.open)) for crew in self._crews]:
            try:
                self._seat(crew, future.result())
            except (OpgaugeError, DeviceLost) as error:
                errors[crew.name] = str(error)
                crew.close()
        if not self._seats:
            raise OpgaugeError(next(iter(errors.values())))
        for name, cause in errors.items():
            log.warning("%s is not used: %s", name, cause)
        environments = [seat.environment for seat in self._seats if seat.number == 0]
        return [each for at, each in enumerate(environments) if each not in environments[:at]]

    def add(self, jobs: Iterable[Job]) -> None:
        def adding() -> list[Placed]:
            self._backlog.add(jobs)
            return []

        self._events.put(adding)

    def drop(self, kernel: Kernel, outcome: Outcome) -> None:
        """Its jobs that have not started end with this outcome."""
        self._events.put(partial(self._dropped, kernel, outcome))

    def stop(self) -> None:
        self._events.put(None)

    def outcomes(self) -> Iterator[Placed]:
        """A worker gets its next job only once the caller has taken its last outcomes."""
        while True:
            if self._events.empty():
                self._assign()
                is_needed = self._stays_warm or bool(self._backlog or self._solitary)
                if is_needed and not (self._seats or self._reopening):
                    raise OpgaugeError("every device has been lost")
                if not (is_needed or any(seat.is_busy for seat in self._seats)):
                    return
            if (event := self._events.get()) is None:
                return
            yield from event()

    def _seat(self, crew: DeviceWorkers, opened: tuple[Environment, int]) -> None:
        environment, seats = opened
        self._seats += [_Seat(crew, number, environment) for number in range(seats)]
        # So that a few jobs spread over the devices before they share one.
        self._seats.sort(key=lambda seat: seat.number)
        self._any_environment = environment

    def _assign(self) -> None:
        if self._emptied is None:
            if self._solitary and self._seats and (self._stays_warm or not self._backlog):
                self._emptied = self._seats[0].crew
        elif not (self._solitary or any(seat.is_alone for seat in self._seats)):
            self._emptied = None
        for seat in self._seats:
            if not seat.is_busy:
                self._occupy(seat)

    def _occupy(self, seat: _Seat) -> None:
        crew, is_emptied = seat.crew, seat.crew is self._emptied
        if seat.last is not None and (is_emptied or not self._backlog.has(seat.last.kernel)):
            self._backlog.leave(seat.last.kernel)
            seat.last = None
            self._start(seat, partial(crew.finish, seat.number))
        elif is_emptied and seat.worker != "none":
            seat.worker = "none"
            self._start(seat, partial(crew.retire, seat.number, False))
        elif is_emptied:
            if not any(each.is_busy or each.worker != "none" for each in self._seats if each.crew is crew):
                alone = self._solitary.popleft()
                seat.given, seat.worker, seat.is_alone = {alone}, "used", True
                self._start(seat, lambda: crew.judge(seat.number, alone) + crew.finish(seat.number))
        elif self._stays_warm and seat.last is None and seat.worker != "fresh":
            seat.worker = "fresh"
            self._start(seat, partial(crew.retire, seat.number, True))
        elif (job := self._backlog.take(after=seat.last)) is not None:
            seat.last, seat.worker = job, "used"
            seat.given.add(job)
            self._start(seat, partial(crew.judge, seat.number, job))

    def _start(self, seat: _Seat, work: Callable[[], list[Judged] | None]) -> None:
        seat.is_busy = True
        self._when_done(work, partial(self._ended, seat))

    def _when_done(self, work: Callable[[], Any], then: Callable[[Future[Any]], Iterable[Placed]]) -> None:
        self._threads.submit(work).add_done_callback(lambda future: self._events.put(partial(then, future)))

    def _ended(self, seat: _Seat, future: Future[list[Judged] | None]) -> Iterator[Placed]:
        try:
            ended = future.result() or []
        except DeviceLost as loss:
            yield from self._lost(seat, loss)
            return
        was_alone, seat.is_busy, seat.is_alone = seat.is_alone, False, False
        for judged in ended:
            seat.given.remove(judged.job)
            if judged.crowded and not was_alone:
                self._solitary.append(judged.job)
            else:
                self._losses.pop(judged.job, None)
                yield judged, seat.environment

    def _lost(self, failed: _Seat, loss: DeviceLost) -> Iterator[Placed]:
        """The crew's busy seats each come here in their turn, and the last of them tries to bring it back."""
        crew = failed.crew
        gone = [seat for seat in self._seats if seat is failed or (seat.crew is crew and not seat.is_busy)]
        self._seats = [seat for seat in self._seats if seat not in gone]
        if self._emptied is crew:
            self._emptied = None
        for seat in gone:
            if seat.last is not None:
                self._backlog.leave(seat.last.kernel)
            for job in seat.given:
                self._losses[job] += 1
                if seat.is_alone and self._losses[job] > LOSSES_IN_COMPANY:
                    yield from self._convicted(job, seat.environment)
                elif seat.is_alone or self._losses[job] >= LOSSES_IN_COMPANY:
                    self._solitary.append(job)
                else:
                    self._backlog.add([job])
        if not any(seat.crew is crew for seat in self._seats):
            log.warning("%s was lost, so its jobs will run again: %s", crew.name, loss)
            self._reopening += 1
            self._when_done(crew.open, partial(self._reopened, crew))

    def _convicted(self, job: Job, environment: Environment) -> Iterator[Placed]:
        message = f"its device was lost each of the {self._losses.pop(job)} times that it ran, the last time alone"
        yield Judged(job, Outcome(status="crashed", message=message), job.case.args), environment
        self._losses_alone[job.kernel] += 1
        if self._losses_alone[job.kernel] >= LOSSES_ALONE:
            message = f"not tried again, since {LOSSES_ALONE} other jobs of this kernel each took a device down"
            yield from self._dropped(job.kernel, Outcome(status="crashed", message=message))

    def _reopened(self, crew: DeviceWorkers, future: Future[tuple[Environment, int]]) -> list[Placed]:
        self._reopening -= 1
        try:
            self._seat(crew, future.result())
        except (OpgaugeError, DeviceLost) as error:
            log.warning("%s is no longer used: %s", crew.name, error)
        return []

    def _dropped(self, kernel: Kernel, outcome: Outcome) -> list[Placed]:
        jobs = [*self._backlog.drop(kernel), *(job for job in self._solitary if job.kernel == kernel)]
        self._solitary = deque(job for job in self._solitary if job.kernel != kernel)
        return [(Judged(job, outcome, job.case.args), self._any_environment) for job in jobs]
