"""Gets exactly one outcome for each job, whatever the kernel does to its worker."""

import signal
import time
from dataclasses import dataclass

from msgspec import structs

from opgauge.model.errors import OpgaugeError
from opgauge.model.job import Environment, Job, Kernel, Phase
from opgauge.model.result import Outcome
from opgauge.workers.process import WorkerDied, WorkerProcess
from opgauge.workers.protocol import HEARTBEAT_S, Derived, Entered, Finished, Ready, Refused, Setup

# For the judge's own work, which a short --timeout is not meant for.
OWN_WORK_LIMIT_S = 600.0
# After this many failed imports in a row, a kernel's other jobs get the same outcome without waiting.
IMPORT_ATTEMPTS = 2


@dataclass(frozen=True)
class _Attempt:
    outcome: Outcome
    phase: Phase
    spoiled: bool


class Supervisor:
    def __init__(self, process: WorkerProcess, setup: Setup, timeout_s: float) -> None:
        self._process = process
        self._setup = setup
        self._timeout_s = timeout_s
        self._environment: Environment | None = None
        # Whose code the current worker has run.
        self._kernel: Kernel | None = None
        self._args = ""
        self._failed_imports: dict[Kernel, list[Outcome]] = {}

    def environment(self) -> Environment:
        return self._environment or self._start()

    def judge(self, job: Job) -> tuple[Outcome, str]:
        """With the arguments that were judged, which for an edge case only the worker can work out."""
        self._args = job.case.args
        failed_imports = self._failed_imports.setdefault(job.kernel, [])
        if len(failed_imports) >= IMPORT_ATTEMPTS:
            return failed_imports[-1], self._args
        if self._kernel not in (None, job.kernel):
            self._stop()
        was_used = self._kernel is not None
        attempt = self._attempt(job)
        if was_used and attempt.spoiled and attempt.outcome.status == "skipped":
            # An earlier job may have leaked or overwritten what this one needed.
            attempt = self._attempt(job)
        if attempt.phase is Phase.IMPORT:
            failed_imports.append(attempt.outcome)
        else:
            failed_imports.clear()
        # A baseline that dies or hangs on an edge case has not passed it.
        is_moot = job.edge is not None and attempt.spoiled and attempt.phase is Phase.REFERENCE
        return structs.replace(attempt.outcome, moot=True) if is_moot else attempt.outcome, self._args

    def close(self) -> None:
        self._process.close()

    def _start(self) -> Environment:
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
        self._environment = report.environment
        return report.environment

    def _stop(self) -> int:
        self._kernel = None
        return self._process.stop()

    def _attempt(self, job: Job) -> _Attempt:
        if not self._process.is_running:
            self._start()
        self._kernel = job.kernel
        self._process.send(job)
        phase, started, reference_s = Phase.WAITING, time.monotonic(), 0.0
        limit: float | None = OWN_WORK_LIMIT_S
        try:
            while isinstance(report := self._process.receive(limit), Entered | Derived):
                if isinstance(report, Derived):
                    self._args = report.args
                    continue
                if phase is Phase.REFERENCE:
                    reference_s = time.monotonic() - started
                phase, started = report.phase, time.monotonic()
                limit = self._limit(phase, reference_s)
        except TimeoutError:
            self._stop()
            return _Attempt(self._timed_out(phase, limit), phase, True)
        except WorkerDied:
            message = f"the worker {_ending(self._stop())} while {phase}\n{self._process.last_output()}".strip()
            return _Attempt(Outcome(status="skipped" if _is_own(phase) else "crashed", message=message), phase, True)
        assert isinstance(report, Finished)
        if report.spoiled:
            self._stop()
        return _Attempt(report.outcome, phase, report.spoiled)

    def _limit(self, phase: Phase, reference_s: float) -> float | None:
        if phase is Phase.WAITING:
            return None
        if phase is Phase.TIMING:
            # The call in progress may be the baseline's.
            return self._timeout_s + HEARTBEAT_S + reference_s
        if phase in (Phase.IMPORT, Phase.KERNEL):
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
