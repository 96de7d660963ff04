"""The main loop of a worker process, which carries out its supervisor's orders one at a time until it is killed."""

import os
import resource
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.candidate.interface import Candidate
from opgauge.judge.candidate.stand_in import StandIn
from opgauge.judge.definitions import Definitions
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import HUGE_EDGES, Phase
from opgauge.runtimes import open_runtime
from opgauge.runtimes.runtime import Runtime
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

# A worker may take this share of the memory that was free when it started.
MEMORY_SHARE = 0.9
# Judging a half-precision case takes up to about this many times its own bytes.
JUDGING_FACTOR = 20
# Between jobs a worker keeps up to this much of its share of the device's memory, since the driver allocates slowly.
KEPT_SHARE = 0.6
# Deferred jobs are timed once there are this many, their inputs fill this much of the share, or this long has passed.
MAX_DEFERRED_JOBS = 64
DEFERRED_SHARE = 0.2
LONGEST_DEFERRAL_S = 5.0


def serve(channel: Connection) -> None:
    """Opens the device that the first message names, and then answers orders."""
    setup = protocol.decode_setup(channel.recv_bytes())
    if setup.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpu
    try:
        runtime = open_runtime(setup.device, warm_cache=setup.warm_cache)
    except OpgaugeError as error:
        channel.send_bytes(protocol.encode(SetupFailed(str(error))))
        return
    workers = setup.workers if setup.is_exact else min(setup.workers, runtime.room_for_workers())
    if runtime.is_exclusive:
        workers = 1
    lock = setup.lock if runtime.serial is None else lock_of_device(runtime.serial)
    shared = DeviceLock(lock) if workers > 1 or runtime.serial else None
    turns = DeviceTurns(channel, shared, workers, is_host=runtime.name != "cuda")
    report: protocol.Report = Ready(runtime.environment(), workers, lock)
    turns.enter(Phase.REFERENCE)
    runtime.synchronize()
    _limit_memory(runtime)
    worker = _Worker(channel, runtime, turns, workers, Path(setup.scratch))
    turns.leave()
    while True:
        channel.send_bytes(protocol.encode(report))
        order = protocol.decode_order(channel.recv_bytes())
        report = worker.judge(order) if isinstance(order, JudgeJob | ConfirmSkip) else worker.time_next()


class _Worker:
    """The part of a worker that judges jobs, and holds those whose timing it has deferred.

    A timed call must wait until the other workers' checks have ended, and a check's first call can spend a second
    in cuDNN or a compiler. So a worker that shares its device checks many jobs, and then times them all in one turn.
    """

    def __init__(self, channel: Connection, runtime: Runtime, turns: DeviceTurns, workers: int, scratch: Path) -> None:
        self._channel, self._runtime, self._turns, self._scratch = channel, runtime, turns, scratch
        # A worker only ever has one kernel.
        self._candidate: Candidate | None = None
        self._definitions = Definitions(runtime, scratch)
        self._shares_device = workers > 1
        self._share_bytes = runtime.free_bytes() // workers
        self._deferred: deque[Trial] = deque()
        self._deadline = 0.0

    def judge(self, order: JudgeJob | ConfirmSkip) -> TimingDeferred | AttemptEnded:
        job = order.job
        is_large = job.edge in HUGE_EDGES or job.case.nbytes * JUDGING_FACTOR > self._share_bytes
        self._turns.always_exclusive = is_large
        progress = Progress(self._runtime, self._turns.enter, self._announce_arguments)
        trial = Trial(job, self._candidate_for(order), self._runtime, progress, self._definitions)
        outcome = trial.check()
        may_defer = isinstance(order, JudgeJob) and order.may_defer
        if outcome is None and not (may_defer and self._shares_device and not is_large):
            outcome = trial.time()
        self._release_memory(trial)
        self._turns.leave()
        if outcome is not None:
            return AttemptEnded(outcome, trial.cause, self._is_timing_due())
        if not self._deferred:
            self._deadline = time.monotonic() + LONGEST_DEFERRAL_S
        self._deferred.append(trial)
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
        if self._candidate is None:
            self._candidate = InProcessCandidate(order.job.kernel, self._runtime, self._scratch, self._turns.enter)
        return self._candidate

    def _is_timing_due(self) -> bool:
        """Whether to time the deferred jobs now. If another worker is about to time, the wait is already paid for."""
        return bool(self._deferred) and (
            len(self._deferred) >= MAX_DEFERRED_JOBS
            or time.monotonic() > self._deadline
            or sum(trial.held_bytes for trial in self._deferred) > self._share_bytes * DEFERRED_SHARE
            or self._turns.has_exclusive_waiter()
        )

    def _release_memory(self, trial: Trial) -> None:
        if not needs_restart(trial.cause):
            self._runtime.release_memory(keeping_bytes=int(self._share_bytes * KEPT_SHARE))

    def _announce_arguments(self, args: str) -> None:
        self._channel.send_bytes(protocol.encode(EdgeArguments(args)))


def _limit_memory(runtime: Runtime) -> None:
    """Sees to it that a kernel that takes all memory gets an error, or at worst is the one that the system kills."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # GPU drivers map far more than they use, so only a run on the host can be capped.
    if runtime.name == "cpu":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = psutil.Process().memory_info().data + int(runtime.free_bytes() * MEMORY_SHARE)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
