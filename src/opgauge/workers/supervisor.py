"""The supervisor of one slot, which gets exactly one outcome for each job whatever the kernel does to its worker."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from opgauge.kernels.snapshot import with_original_paths
from opgauge.records.errors import OpgaugeError
from opgauge.records.files import remove_tree
from opgauge.records.job import LOADING, MOST_CRASHES, Cause, Job, Phase
from opgauge.records.kernel import Kernel, Kind
from opgauge.records.result import Outcome
from opgauge.records.text import describe_exit
from opgauge.workers import retry
from opgauge.workers.cancellation import CANCELLED, Cancellation, Cancelled
from opgauge.workers.device_workers import JobOutcome
from opgauge.workers.lock import DeviceLock, LockMode
from opgauge.workers.process import WorkerDied, WorkerProcess
from opgauge.workers.protocol import (
    HEARTBEAT_S,
    AttemptEnded,
    ConfirmSkip,
    EdgeArguments,
    JudgeJob,
    Order,
    Paused,
    PhaseStarted,
    Ready,
    Setup,
    SetupFailed,
    TimeNextJob,
    TimingDeferred,
)
from opgauge.workers.retry import Step, WorkerState

# The time limit for the judge's own work, which a short --timeout is not meant for.
OWN_WORK_LIMIT_S = 600.0
# A crash or a hang in these phases is not the kernel's fault, so the job is `skipped`.
_BLAMELESS_PHASES = (Phase.WAITING, Phase.REFERENCE)
# A warm judge meets the same skips with every candidate, so it remembers up to this many that it has confirmed.
MAX_CONFIRMED_SKIPS = 10_000
# This takes a kernel's place in a job that is run without it. It is no peer, so the job's steps stay the same.
_NO_KERNEL = Kernel(name="", kind=Kind.PYTHON)


@dataclass(frozen=True)
class _Reply:
    """What came of one order, whether the worker reported it, died or ran out of time."""

    # None if the job's timing was deferred.
    outcome: Outcome | None
    phase: Phase
    cause: Cause | None = None


class Supervisor:
    """The parent's side of one slot. It sends orders to the slot's worker, holds it to time limits and replaces it.

    `DeviceWorkers` describes the methods that it shares with this class. A worker writes its kernel's snapshot to
    `scratch`, which is removed when that worker has ended.
    """

    def __init__(self, process: WorkerProcess, setup: Setup, timeout_s: float, scratch: Path) -> None:
        self._scratch = scratch
        self._process = process
        self._setup = structs.replace(setup, scratch=str(scratch))
        self._timeout_s = timeout_s
        self._ready: Ready | None = None
        # The kernel whose code the current worker has run.
        self._kernel: Kernel | None = None
        # The digest of the definition that it has loaded.
        self._definition: str | None = None
        # The current job's arguments, and the time that its reference took.
        self._args = ""
        self._reference_s = 0.0
        # This holds the latest kernel alone, since a warm judge gets new kernels without end.
        self._failed_loads: dict[Kernel, list[Outcome]] = {}
        # The jobs that wait in the worker to be timed, each with the time that its reference took.
        self._deferred: deque[tuple[Job, float]] = deque()
        self._is_timing_due = False
        # The deferred jobs whose worker has stopped, and which must be judged again from the start.
        self._to_repeat: deque[Job] = deque()
        # The skips that have yet to reproduce without their kernel, and the jobs, less their kernel, whose skips did.
        self._doubtful_skips: list[JobOutcome] = []
        self._confirmed_skips: set[Job] = set()
        # The jobs that it has been given and has not returned.
        self._open: set[Job] = set()
        self._cancellation = Cancellation()

    def ready(self) -> Ready:
        """What a worker found out about the device. This starts one if none has run yet."""
        return self._ready or self._start()

    def set_worker_count(self, workers: int) -> None:
        """Fixes the number of workers that share the device, once the first of them has chosen it."""
        self._setup = structs.replace(self._setup, workers=workers, is_exact=True)

    def judge(self, job: Job) -> list[JobOutcome]:
        return self._unless_cancelled(lambda: self._judge_or_defer(job), job)

    def _shares_worker(self, kernel: Kernel) -> bool:
        """In a sandbox each of a package's settings has a process of its own, and those must not pile up."""
        is_same_package = self._kernel is not None and self._kernel.unpinned == kernel.unpinned
        return is_same_package and "sandbox" not in self.ready().environment.details

    def judge_alone(self, job: Job) -> list[JobOutcome]:
        return self._unless_cancelled(
            lambda: self._judge(job, may_defer=False, is_alone=True) + self._confirm_skips(is_alone=True), job
        )

    def finish(self) -> list[JobOutcome]:
        return self._unless_cancelled(lambda: self._end_deferred() + self._confirm_skips(is_alone=False))

    def cancel(self, ticket: int) -> None:
        self._cancellation.request(ticket)

    def _unless_cancelled(self, work: Callable[[], list[JobOutcome]], new: Job | None = None) -> list[JobOutcome]:
        """Does the work. If its kernel is cancelled meanwhile, this kills the worker and ends all the open jobs."""
        if new is not None:
            self._open.add(new)
            self._cancellation.follow(new.kernel.ticket)
        try:
            ended = work()
        except Cancelled:
            self._stop()
            self._to_repeat.clear()
            self._doubtful_skips.clear()
            ended = [JobOutcome(job, CANCELLED, job.case.args) for job in self._open]
        self._open -= {each.job for each in ended}
        return ended

    def _judge_or_defer(self, job: Job) -> list[JobOutcome]:
        if self._kernel not in (None, job.kernel) and not self._shares_worker(job.kernel):
            self.stop_worker()
        ended = self._judge(job, may_defer=True)
        return ended + (self._end_deferred() if self._is_timing_due or self._to_repeat else [])

    def _end_deferred(self) -> list[JobOutcome]:
        ended = []
        while self._deferred or self._to_repeat:
            ended += self._time_next() if self._deferred else self._judge(self._to_repeat.popleft(), may_defer=False)
        return ended

    def stop_worker(self, *, renew: bool = False) -> None:
        if self._process.is_running and not (renew and self._worker_state is WorkerState.FRESH):
            # Tearing a context down is work for the device, so it must not happen while another worker times.
            with closing(DeviceLock(self.ready().lock)) as lock:
                lock.acquire(LockMode.SHARED)
                self._stop()
        if renew and not self._process.is_running:
            self._start()

    def interrupt(self) -> None:
        self._process.interrupt()

    def close(self) -> None:
        self._process.close()
        self._cancellation.close()
        remove_tree(self._scratch)

    @property
    def _worker_state(self) -> WorkerState:
        if not self._process.is_running:
            return WorkerState.STOPPED
        return WorkerState.FRESH if self._kernel is None else WorkerState.USED

    def _judge(self, job: Job, *, may_defer: bool, is_alone: bool = False) -> list[JobOutcome]:
        self._args, self._reference_s = job.case.args, 0.0
        failed_loads = self._failed_loads.get(job.kernel, [])
        self._failed_loads = {job.kernel: failed_loads}
        if len(failed_loads) >= retry.MAX_FAILED_LOADS:
            return [JobOutcome(job, failed_loads[-1], self._args)]
        reply, step = self._attempt(job, JudgeJob(job, may_defer), is_alone=is_alone)
        if step is Step.RETRY_IN_FRESH_WORKER:
            reply, step = self._attempt(job, JudgeJob(job, may_defer=False), is_alone=is_alone)
        if job.search is not None:
            reply, step = self._search_past_crashes(job, reply, step, is_alone=is_alone)
        reply, step = self._again_in_pieces(job, reply, step, is_alone=is_alone)
        if reply.phase not in LOADING:
            failed_loads.clear()
        if reply.outcome is None:
            self._deferred.append((job, self._reference_s))
            return []
        if reply.phase in LOADING:
            failed_loads.append(reply.outcome)
        if step is Step.NOT_APPLICABLE:
            return self._unless_doubtful(JobOutcome(job, structs.replace(reply.outcome, moot=True), self._args), reply)
        return self._unless_doubtful(JobOutcome(job, reply.outcome, self._args, step), reply)

    def _unless_doubtful(self, ended: JobOutcome, reply: _Reply) -> list[JobOutcome]:
        """Holds a skip back for `_confirm_skips`, if its kernel may have caused it."""
        is_doubtful = ended.next_step is Step.FINAL and retry.is_doubtful_skip(
            ended.outcome, reply.phase, ended.job.kernel, reply.cause
        )
        if not is_doubtful or structs.replace(ended.job, kernel=_NO_KERNEL) in self._confirmed_skips:
            return [ended]
        self._doubtful_skips.append(ended)
        return []

    def _confirm_skips(self, *, is_alone: bool) -> list[JobOutcome]:
        """Runs the skipped jobs without their kernel, all in one fresh worker, which the next kernel can then have."""
        skips, self._doubtful_skips = self._doubtful_skips, []
        if skips and self._worker_state is WorkerState.USED:
            self.stop_worker()
        ended, unconfirmed = [], []
        for skip in skips:
            bare = structs.replace(skip.job, kernel=_NO_KERNEL)
            reply, step = self._attempt(bare, ConfirmSkip(bare), is_alone=is_alone)
            assert reply.outcome is not None
            if reply.outcome.status == "passed":
                unconfirmed.append(skip.job)
                continue
            if len(self._confirmed_skips) >= MAX_CONFIRMED_SKIPS:
                self._confirmed_skips.clear()
            if reply.cause is None:
                self._confirmed_skips.add(bare)
            ended.append(skip._replace(next_step=step) if step is Step.RETRY_ON_EMPTY_DEVICE else skip)
        return ended + [self._judge_once_more(job, is_alone=is_alone) for job in unconfirmed]

    def _judge_once_more(self, job: Job, *, is_alone: bool) -> JobOutcome:
        """Free memory comes and goes, and an earlier job may have done the harm, so a kernel gets one fresh start."""
        if self._worker_state is WorkerState.USED:
            self.stop_worker()
        ended = self._judge(job, may_defer=False, is_alone=is_alone)
        if ended:
            return ended[0]
        skip = self._doubtful_skips.pop()
        return skip._replace(outcome=retry.blamed_for_skip(skip.outcome))

    def _search_past_crashes(self, job: Job, reply: _Reply, step: Step, *, is_alone: bool) -> tuple[_Reply, Step]:
        """Starts a batch again for each call that takes its worker down, so that it can shrink that call and go on."""
        assert job.search is not None
        crashes: dict[str, Outcome] = {}
        while (
            reply.outcome and retry.blames_one_call(reply.cause, reply.phase) and step is not Step.RETRY_ON_EMPTY_DEVICE
        ):
            if self._args in crashes or len(crashes) >= 2 * MOST_CRASHES:
                break
            crashes[self._args] = reply.outcome
            again = structs.replace(job, search=structs.replace(job.search, crashes=tuple(crashes.items())))
            reply, step = self._attempt(job, JudgeJob(again, may_defer=False), is_alone=is_alone)
        return reply, step

    def _again_in_pieces(self, job: Job, reply: _Reply, step: Step, *, is_alone: bool) -> tuple[_Reply, Step]:
        """The first attempt stands if this one is skipped, since that says what went wrong."""
        cutting = reply.outcome and retry.cutting_after(job, reply.outcome, reply.phase, reply.cause)
        if step is not Step.FINAL or not cutting:
            return reply, step
        order = JudgeJob(structs.replace(job, cutting=cutting), may_defer=False)
        again, next_step = self._attempt(job, order, is_alone=is_alone)
        is_skipped = again.outcome is not None and again.outcome.status == "skipped" and next_step is Step.FINAL
        return (reply, step) if is_skipped else (again, next_step)

    def _time_next(self) -> list[JobOutcome]:
        job, self._reference_s = self._deferred.popleft()
        reply, step = self._attempt(job, TimeNextJob(), is_alone=False)
        assert reply.outcome is not None
        if step is Step.RETRY_IN_FRESH_WORKER:
            self._to_repeat.append(job)
            return []
        return self._unless_doubtful(JobOutcome(job, reply.outcome, job.case.args, step), reply)

    def _attempt(self, job: Job, order: Order, *, is_alone: bool) -> tuple[_Reply, Step]:
        """Has the order carried out, and looks up the job's next step."""
        worker = self._worker_state
        if not isinstance(order, TimeNextJob):
            order = structs.replace(order, is_alone=is_alone)
        reply = self._send_with_kernel(job.kernel, order)
        attempt = retry.Attempt(
            cause=reply.cause,
            phase=reply.phase,
            is_skipped=reply.outcome is not None and reply.outcome.status == "skipped",
            is_edge_case=job.edge is not None,
            worker=worker,
            has_contention=self.ready().workers > 1 and not is_alone,
        )
        return reply, retry.after_attempt(attempt)

    def _send_with_kernel(self, kernel: Kernel, order: Order) -> _Reply:
        """Makes sure that there is a worker and that it has the kernel's files, and then sends the order."""
        if not (isinstance(order, TimeNextJob) or self._process.is_running):
            self._start()
        if isinstance(order, JudgeJob):
            if self._kernel == kernel:
                # The worker has kept the snapshot from its first job.
                bare = structs.replace(kernel, snapshot=None)
                order = structs.replace(order, job=structs.replace(order.job, kernel=bare))
            self._kernel = kernel
        reply = self._send_with_definition(order)
        if reply.outcome is None or not reply.outcome.message:
            return reply
        message = with_original_paths(reply.outcome.message, kernel, self._scratch)
        return replace(reply, outcome=structs.replace(reply.outcome, message=message))

    def _send_with_definition(self, order: Order) -> _Reply:
        """A definition may hold large example tensors, so the worker is sent each one's files only once."""
        if isinstance(order, TimeNextJob) or (definition := order.job.case.definition) is None:
            return self._send(order)
        if is_loaded := definition.digest == self._definition:
            order = structs.replace(order, job=structs.replace(order.job, case=order.job.case.without_code()))
        self._definition = None
        reply = self._send(order)
        if self._process.is_running and (is_loaded or reply.outcome is None or reply.outcome.status != "skipped"):
            self._definition = definition.digest
        return reply

    def _send(self, order: Order) -> _Reply:
        """Sends the order and follows the worker through its phases. A worker that needs a restart is stopped."""
        self._process.send(order)
        phase = Phase.WAITING
        started = paused = time.monotonic()
        limit: float | None = OWN_WORK_LIMIT_S
        try:
            while isinstance(
                report := self._process.receive(limit, self._cancellation), PhaseStarted | EdgeArguments | Paused
            ):
                if isinstance(report, Paused):
                    # The time limit does not start anew, or a kernel that hangs would never reach it.
                    now = time.monotonic()
                    if report.is_over:
                        started += now - paused
                    paused, whole = now, self._limit(phase)
                    limit = max(whole - (now - started), 0) if report.is_over and whole else None
                    continue
                if isinstance(report, EdgeArguments):
                    self._args = report.args
                    continue
                if phase is Phase.REFERENCE:
                    self._reference_s = time.monotonic() - started
                phase, started = report.phase, time.monotonic()
                limit = self._limit(phase)
        except TimeoutError:
            self._stop()
            return _Reply(self._timed_out(phase, self._limit(phase) or OWN_WORK_LIMIT_S), phase, Cause.TIMED_OUT)
        except WorkerDied:
            return _Reply(self._died(phase, self._stop()), phase, Cause.WORKER_DIED)
        assert isinstance(report, TimingDeferred | AttemptEnded)
        self._is_timing_due = report.is_timing_due
        if isinstance(report, TimingDeferred):
            return _Reply(None, phase)
        if retry.needs_restart(report.cause):
            self._stop()
        return _Reply(report.outcome, phase, report.cause)

    def _start(self) -> Ready:
        self._process.start()
        self._process.send(self._setup)
        limit: float | None = OWN_WORK_LIMIT_S
        try:
            while isinstance(report := self._process.receive(limit), PhaseStarted):
                limit = None if report.phase is Phase.WAITING else OWN_WORK_LIMIT_S
        except (WorkerDied, TimeoutError):
            ending = describe_exit(self._stop())
            raise OpgaugeError(f"a worker could not start: it {ending}\n{self._process.last_output()}") from None
        if isinstance(report, SetupFailed):
            raise OpgaugeError(report.message)
        assert isinstance(report, Ready)
        self._ready = report
        return report

    def _stop(self) -> int:
        self._kernel = self._definition = None
        self._to_repeat += [job for job, _ in self._deferred]
        self._deferred.clear()
        code = self._process.stop()
        remove_tree(self._scratch)
        return code

    def _limit(self, phase: Phase) -> float | None:
        """How many seconds the worker may stay silent in this phase. None means for ever."""
        if phase is Phase.WAITING:
            return None
        if phase is Phase.TIMING:
            # The call in progress may be the baseline's.
            return self._timeout_s + HEARTBEAT_S + self._reference_s
        if phase in (Phase.IMPORT, Phase.KERNEL, Phase.TUNING):
            return self._timeout_s
        return max(self._timeout_s, OWN_WORK_LIMIT_S)

    def _timed_out(self, phase: Phase, limit: float) -> Outcome:
        message = f"still {phase} after {limit:.3g} s; --timeout raises the limit"
        return Outcome(
            status="skipped" if phase in _BLAMELESS_PHASES else "timeout", message=message, timeout_s=self._timeout_s
        )

    def _died(self, phase: Phase, code: int) -> Outcome:
        message = f"the worker {describe_exit(code)} while {phase}\n{self._process.last_output()}".strip()
        return Outcome(status="skipped" if phase in _BLAMELESS_PHASES else "crashed", message=message)
