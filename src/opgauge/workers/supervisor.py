"""Gets exactly one outcome for each job, whatever the kernel does to its worker."""

import shutil
import signal
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import LOADING, Job, Kernel, Phase
from opgauge.records.kernel_files import lay_out
from opgauge.records.result import Outcome
from opgauge.workers.lock import DeviceLock
from opgauge.workers.process import WorkerDied, WorkerProcess
from opgauge.workers.protocol import (
    HEARTBEAT_S,
    Deferred,
    Derived,
    Entered,
    Finished,
    Judge,
    Ready,
    Refused,
    Setup,
    TimeNext,
)

# For the judge's own work, which a short --timeout is not meant for.
OWN_WORK_LIMIT_S = 600.0
# After this many failed imports in a row, a kernel's other jobs get the same outcome without waiting.
IMPORT_ATTEMPTS = 2


class Judged(NamedTuple):
    job: Job
    outcome: Outcome
    # The arguments that were judged, which for an edge case only the worker can work out.
    args: str
    # It ran short of memory while other workers held some, so this outcome is not final.
    crowded: bool = False


@dataclass(frozen=True)
class _Attempt:
    # None if the job waits to be timed.
    outcome: Outcome | None
    phase: Phase
    spoiled: bool
    crowded: bool = False


class Supervisor:
    """A kernel that travels is laid out in `scratch` for as long as its worker lives."""

    def __init__(self, process: WorkerProcess, setup: Setup, timeout_s: float, scratch: Path) -> None:
        self._scratch = scratch
        self._process = process
        self._setup = setup
        self._timeout_s = timeout_s
        self._ready: Ready | None = None
        # Whose code the current worker has run.
        self._kernel: Kernel | None = None
        self._laid_out: Kernel | None = None
        self._args = ""
        # Of the latest kernel alone, since kernels may keep coming.
        self._failed_imports: dict[Kernel, list[Outcome]] = {}
        # Jobs that wait in the worker to be timed, with what their reference took; and those that died with it.
        self._deferred: deque[tuple[Job, float]] = deque()
        self._lost: deque[Job] = deque()
        self._is_due = False
        self._reference_s = 0.0

    def ready(self) -> Ready:
        """What its first worker found."""
        return self._ready or self._start()

    def join(self, workers: int) -> None:
        """Takes the number of workers that another supervisor's has settled on."""
        self._setup = structs.replace(self._setup, workers=workers, is_exact=True)

    def judge(self, job: Job) -> list[Judged]:
        """The jobs that ended meanwhile. This one may come from a later call, or from `finish`.

        The caller has it `finish` one kernel's jobs before it gives it another's.
        """
        if self._kernel not in (None, job.kernel):
            self.retire()
        judged = self._judge(job, may_defer=True)
        return judged + (self.finish() if self._is_due or self._lost else [])

    def finish(self) -> list[Judged]:
        """Ends every job that it has been given."""
        judged = []
        while self._deferred or self._lost:
            if not self._deferred:
                judged += self._judge(self._lost.popleft(), may_defer=False)
                continue
            job, self._reference_s = self._deferred.popleft()
            attempt = self._attempt(TimeNext())
            assert attempt.outcome is not None
            if attempt.spoiled and attempt.outcome.status == "skipped" and not attempt.crowded:
                self._lost.append(job)
            else:
                judged.append(Judged(job, attempt.outcome, job.case.args, attempt.crowded))
        return judged

    def _judge(self, job: Job, *, may_defer: bool) -> list[Judged]:
        self._args, self._reference_s = job.case.args, 0.0
        failed_imports = self._failed_imports.get(job.kernel, [])
        self._failed_imports = {job.kernel: failed_imports}
        if len(failed_imports) >= IMPORT_ATTEMPTS:
            return [Judged(job, failed_imports[-1], self._args)]
        was_used = self._kernel is not None
        attempt = self._attempt(Judge(job, may_defer))
        is_skipped = attempt.outcome is not None and attempt.outcome.status == "skipped"
        if was_used and attempt.spoiled and is_skipped and not attempt.crowded:
            # An earlier job may have leaked or overwritten what this one needed.
            attempt = self._attempt(Judge(job, False))
        if attempt.phase not in LOADING:
            failed_imports.clear()
        if attempt.outcome is None:
            self._deferred.append((job, self._reference_s))
            return []
        if attempt.phase in LOADING:
            failed_imports.append(attempt.outcome)
        # A baseline that dies or hangs on an edge case has not passed it.
        is_moot = job.edge is not None and attempt.spoiled and attempt.phase is Phase.REFERENCE
        outcome = structs.replace(attempt.outcome, moot=True) if is_moot else attempt.outcome
        return [Judged(job, outcome, self._args, attempt.crowded)]

    def interrupt(self) -> None:
        self._process.interrupt()

    def close(self) -> None:
        self._process.close()

    def _start(self) -> Ready:
        self._process.start()
        self._process.send(self._setup)
        limit: float | None = OWN_WORK_LIMIT_S
        try:
            while isinstance(report := self._process.receive(limit), Entered):
                limit = None if report.phase is Phase.WAITING else OWN_WORK_LIMIT_S
        except (WorkerDied, TimeoutError):
            ending = _ending(self._stop())
            raise OpgaugeError(f"a worker could not start: it {ending}\n{self._process.last_output()}") from None
        if isinstance(report, Refused):
            raise OpgaugeError(report.message)
        assert isinstance(report, Ready)
        self._ready = report
        return report

    def retire(self, *, renew: bool = False) -> None:
        """Ends its worker, which is work for the device too. With `renew`, leaves a fresh one ready."""
        if self._process.is_running and not (renew and self._kernel is None):
            with closing(DeviceLock(self.ready().lock)) as lock:
                lock.share()
                self._stop()
        if renew and not self._process.is_running:
            self._start()

    def _stop(self) -> int:
        self._kernel = self._laid_out = None
        self._lost += [job for job, _ in self._deferred]
        self._deferred.clear()
        code = self._process.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return code

    def _attempt(self, order: Judge | TimeNext) -> _Attempt:
        if isinstance(order, Judge):
            if not self._process.is_running:
                self._start()
            self._kernel = order.job.kernel
            self._laid_out = self._laid_out or lay_out(self._kernel, self._scratch)
            order = Judge(structs.replace(order.job, kernel=self._laid_out), order.may_defer)
        attempt = self._carry_out(order)
        if attempt.outcome is None or str(self._scratch) not in attempt.outcome.message:
            return attempt
        message = attempt.outcome.message.replace(f"{self._scratch}/", "")
        return replace(attempt, outcome=structs.replace(attempt.outcome, message=message))

    def _carry_out(self, order: Judge | TimeNext) -> _Attempt:
        self._process.send(order)
        phase, started = Phase.WAITING, time.monotonic()
        limit: float | None = OWN_WORK_LIMIT_S
        try:
            while isinstance(report := self._process.receive(limit), Entered | Derived):
                if isinstance(report, Derived):
                    self._args = report.args
                    continue
                if phase is Phase.REFERENCE:
                    self._reference_s = time.monotonic() - started
                phase, started = report.phase, time.monotonic()
                limit = self._limit(phase)
        except TimeoutError:
            self._stop()
            return _Attempt(self._timed_out(phase, limit), phase, True)
        except WorkerDied:
            message = f"the worker {_ending(self._stop())} while {phase}\n{self._process.last_output()}".strip()
            return _Attempt(Outcome(status="skipped" if _is_own(phase) else "crashed", message=message), phase, True)
        assert isinstance(report, Deferred | Finished)
        self._is_due = report.due
        if isinstance(report, Deferred):
            return _Attempt(None, phase, False)
        if report.spoiled:
            self._stop()
        return _Attempt(report.outcome, phase, report.spoiled, report.crowded)

    def _limit(self, phase: Phase) -> float | None:
        if phase is Phase.WAITING:
            return None
        if phase is Phase.TIMING:
            # The call in progress may be the baseline's.
            return self._timeout_s + HEARTBEAT_S + self._reference_s
        if phase in (Phase.IMPORT, Phase.KERNEL, Phase.TUNING):
            return self._timeout_s
        return max(self._timeout_s, OWN_WORK_LIMIT_S)

    def _timed_out(self, phase: Phase, limit: float | None) -> Outcome:
        message = f"still {phase} after {limit:.3g} s; --timeout raises the limit"
        return Outcome(status="skipped" if _is_own(phase) else "timeout", message=message, timeout_s=self._timeout_s)


def _is_own(phase: Phase) -> bool:
    return phase in (Phase.WAITING, Phase.REFERENCE)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hint = ", as the system does when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
