"""The main loop of a worker process, which carries out its supervisor's orders one at a time until it is killed."""

import os
import time
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from opgauge.host.limits import HostLimits
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.candidate.interface import Candidate
from opgauge.judge.candidate.stand_in import StandIn
from opgauge.judge.definitions import Definitions
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import HUGE_EDGES, Phase
from opgauge.records.kernel import Kind
from opgauge.runtimes import open_runtime
from opgauge.runtimes.memory_cap import cap_memory
from opgauge.runtimes.runtime import Runtime
from opgauge.sandbox.support import CannotConfine, missing_support
from opgauge.sandbox.usage import Limits
from opgauge.workers import protocol
from opgauge.workers.lock import DeviceLock, lock_of_device
from opgauge.workers.protocol import (
    AttemptEnded,
    ConfirmSkip,
    EdgeArguments,
    JudgeJob,
    Ready,
    SetupFailed,
    TimingDeferred,
)
from opgauge.workers.retry import needs_restart
from opgauge.workers.turns import DeviceTurns

if TYPE_CHECKING:
    from opgauge.judge.candidate.confined.sandbox import Sandbox

# A worker may take this share of the memory that was free when it started.
MEMORY_SHARE = 0.9
# A confined kernel may take this share, since the worker holds its inputs and its outputs too.
CONFINED_SHARE = 0.5
# Judging a half-precision case takes up to about this many times its own bytes.
JUDGING_FACTOR = 20
# Between jobs a worker keeps up to this much of its share of the device's memory, since the driver allocates slowly.
KEPT_SHARE = 0.6
# Deferred jobs are timed once there are this many, their inputs fill this much of the share, or this long has passed.
MAX_DEFERRED_JOBS = 64
DEFERRED_SHARE = 0.2
LONGEST_DEFERRAL_S = 5.0
# For this long after its first job, a worker goes on checking even if others wait to time. Each new turn can mean a
# wait for another worker's start or compiler, which is longer than all the checks of a candidate with a few cases.
FIRST_TURN_S = 0.15


def serve(channel: Connection, *, confines: bool) -> None:
    """Opens the device that the first message names, and then answers orders."""
    report: protocol.Report
    try:
        worker, report = _start(channel, confines=confines)
    except OpgaugeError as error:
        channel.send_bytes(protocol.encode(SetupFailed(str(error))))
        channel.recv_bytes()
        return
    while True:
        channel.send_bytes(protocol.encode(report))
        order = protocol.decode_order(channel.recv_bytes())
        report = worker.judge(order) if isinstance(order, JudgeJob | ConfirmSkip) else worker.time_next()


def prepare_sandbox() -> None:
    """Imports what confining needs, so that each fork has it."""
    if missing_support() is None:
        import opgauge.judge.candidate.confined.candidate  # noqa: F401


def _start(channel: Connection, *, confines: bool) -> tuple["_Worker", Ready]:
    if confines:
        if reason := missing_support():
            raise CannotConfine(reason)
        from opgauge.judge.candidate.confined.sandbox import Sandbox, fork_child

        child = fork_child()
    setup = protocol.decode_setup(channel.recv_bytes())
    os.environb.update(setup.environment)
    if setup.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpu
    runtime = open_runtime(setup.device, setup.method)
    workers = setup.workers if setup.is_exact else min(setup.workers, runtime.room_for_workers())
    if runtime.is_exclusive:
        workers = 1
    lock = setup.lock if runtime.serial is None else lock_of_device(runtime.serial)
    runtime.watch_for_disturbances(Path(f"{lock}.workers"), [os.getpid(), *([child.pid] if confines else [])])
    shared = DeviceLock(lock) if workers > 1 or runtime.serial else None
    turns = DeviceTurns(channel, shared, workers, is_host=runtime.name != "cuda")
    environment, scratch, sandbox = runtime.environment(), Path(setup.scratch), None
    turns.enter(Phase.REFERENCE)
    runtime.synchronize()
    cap_memory(runtime, int(runtime.free_bytes() * MEMORY_SHARE))
    if confines:
        limits = Limits(memory_bytes=int(HostLimits().free_bytes() * CONFINED_SHARE))
        sandbox = Sandbox(child, runtime, scratch, limits, turns=turns, gpu=setup.gpu, method=setup.method)
        environment = structs.replace(environment, details=environment.details | {"sandbox": "on"})
    worker = _Worker(channel, runtime, turns, workers, scratch, sandbox)
    turns.leave()
    return worker, Ready(environment, workers, lock)


class _Worker:
    """The part of a worker that judges jobs, and holds those whose timing it has deferred.

    A timed call must wait until the other workers' checks have ended, and a check's first call can spend a second
    in cuDNN or a compiler. So a worker that shares its device checks many jobs, and then times them all in one turn.
    """

    def __init__(
        self,
        channel: Connection,
        runtime: Runtime,
        turns: DeviceTurns,
        workers: int,
        scratch: Path,
        sandbox: "Sandbox | None",
    ) -> None:
        self._sandbox = sandbox
        self._channel, self._runtime, self._turns, self._scratch = channel, runtime, turns, scratch
        # A worker only ever has one kernel, or one package in each of its settings in turn.
        self._candidate: Candidate | None = None
        self._definitions = Definitions(runtime, scratch)
        self._shares_device = workers > 1
        self._share_bytes = runtime.free_bytes() // workers
        self._deferred: deque[Trial] = deque()
        self._deadline = 0.0
        self._first_turn_ends: float | None = None

    def judge(self, order: JudgeJob | ConfirmSkip) -> TimingDeferred | AttemptEnded:
        job = order.job
        is_large = job.edge in HUGE_EDGES or job.case.nbytes * JUDGING_FACTOR > self._share_bytes
        self._turns.always_exclusive = is_large
        self._runtime.has_contention = self._shares_device and not order.is_alone
        progress = Progress(self._runtime, self._turns.enter, self._announce_arguments)
        trial = Trial(job, self._candidate_for(order), self._runtime, progress, self._definitions)
        outcome = trial.check()
        may_defer = isinstance(order, JudgeJob) and order.may_defer
        if outcome is None and not (may_defer and self._shares_device and not is_large):
            outcome = trial.time()
        self._release_memory(trial)
        self._first_turn_ends = self._first_turn_ends or time.monotonic() + FIRST_TURN_S
        if outcome is not None:
            self._turns.leave()
            return AttemptEnded(outcome, trial.cause, self._is_timing_due())
        if not self._deferred:
            self._deadline = time.monotonic() + LONGEST_DEFERRAL_S
        self._deferred.append(trial)
        if time.monotonic() < self._first_turn_ends and not self._is_full():
            self._turns.stay()
            return TimingDeferred(is_timing_due=False)
        self._turns.leave()
        return TimingDeferred(self._is_timing_due())

    def time_next(self) -> AttemptEnded:
        trial = self._deferred.popleft()
        self._turns.always_exclusive = True
        outcome = trial.time()
        if not self._deferred:
            self._release_memory(trial)
        self._turns.leave(staying_queued=bool(self._deferred))
        return AttemptEnded(outcome, trial.cause, bool(self._deferred))

    def _candidate_for(self, order: JudgeJob | ConfirmSkip) -> Candidate:
        if isinstance(order, ConfirmSkip):
            return StandIn(self._runtime)
        if order.job.kernel.kind is Kind.PACKAGE and order.job.kernel.snapshot and self._sandbox is None:
            # Only the first job of a setting carries the snapshot.
            self._candidate = None
        if self._candidate is None and self._sandbox is not None and not order.job.kernel.is_peer:
            from opgauge.judge.candidate.confined.candidate import ConfinedCandidate

            self._candidate = ConfinedCandidate(order.job.kernel, self._sandbox)
        if self._candidate is None:
            self._candidate = InProcessCandidate(order.job.kernel, self._runtime, self._scratch, self._turns.enter)
        return self._candidate

    def _is_timing_due(self) -> bool:
        """Whether to time the deferred jobs now. If another worker is about to time, the wait is already paid for."""
        return bool(self._deferred) and (
            self._is_full() or time.monotonic() > self._deadline or self._turns.has_exclusive_waiter()
        )

    def _is_full(self) -> bool:
        held_bytes = sum(trial.held_bytes for trial in self._deferred)
        return len(self._deferred) >= MAX_DEFERRED_JOBS or held_bytes > self._share_bytes * DEFERRED_SHARE

    def _release_memory(self, trial: Trial) -> None:
        if not needs_restart(trial.cause):
            self._runtime.release_memory(keeping_bytes=int(self._share_bytes * KEPT_SHARE))

    def _announce_arguments(self, args: str) -> None:
        self._channel.send_bytes(protocol.encode(EdgeArguments(args)))
