"""A worker: does what it is told, one order at a time, until it is killed."""

import os
import resource
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from opgauge.judge.trial import Trial
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import HUGE_EDGES, Cause, Phase
from opgauge.runtimes import open_runtime
from opgauge.runtimes.runtime import Runtime
from opgauge.workers import protocol
from opgauge.workers.lock import DeviceLock, lock_of_device
from opgauge.workers.phases import Phases
from opgauge.workers.protocol import Deferred, Derived, Finished, Judge, Ready, Refused

# A worker may take this share of the memory that was free when it started.
MEMORY_SHARE = 0.9
# Judging a half-precision case takes up to about this many times its own bytes.
JUDGING_FACTOR = 20
# Between jobs a worker keeps up to this much of its share, since getting memory from the driver is slow.
KEPT_SHARE = 0.6
# Jobs wait to be timed until there are this many, or their inputs take this much of its share, or for this long.
MOST_DEFERRED = 64
DEFERRED_SHARE = 0.2
LONGEST_DEFERRAL_S = 5.0


def serve(channel: Connection) -> None:
    setup = protocol.decode_setup(channel.recv_bytes())
    if setup.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpu
    try:
        runtime = open_runtime(setup.device, warm_cache=setup.warm_cache)
    except OpgaugeError as error:
        channel.send_bytes(protocol.encode(Refused(str(error))))
        return
    workers = setup.workers if setup.is_exact else min(setup.workers, runtime.room_for_workers())
    lock = setup.lock if runtime.serial is None else lock_of_device(runtime.serial)
    phases = Phases(channel, DeviceLock(lock) if workers > 1 or runtime.serial else None, workers)
    report: protocol.Report = Ready(runtime.environment(), workers, lock)
    phases.enter(Phase.REFERENCE)
    runtime.synchronize()
    _limit_memory(runtime)
    worker = _Worker(channel, runtime, phases, workers)
    phases.leave()
    while True:
        channel.send_bytes(protocol.encode(report))
        order = protocol.decode_order(channel.recv_bytes())
        report = worker.judge(order) if isinstance(order, Judge) else worker.time_next()


class _Worker:
    """Among others, it puts off timing until it has many jobs to time.

    Timing waits for every check in progress, and a first call can spend a second in cuDNN or a compiler.
    """

    def __init__(self, channel: Connection, runtime: Runtime, phases: Phases, workers: int) -> None:
        self._channel, self._runtime, self._phases = channel, runtime, phases
        self._has_company = workers > 1
        self._share = runtime.free_bytes() // workers
        self._deferred: deque[Trial] = deque()
        self._deadline = 0.0

    def judge(self, order: Judge) -> Deferred | Finished:
        job = order.job
        alone = job.edge in HUGE_EDGES or job.case.nbytes * JUDGING_FACTOR > self._share
        self._phases.alone = alone
        trial = Trial(job, self._runtime, self._phases.enter, self._announce_arguments)
        outcome = trial.check()
        if outcome is None and not (order.may_defer and self._has_company and not alone):
            outcome = trial.time()
        self._tidy(trial)
        self._phases.leave()
        if outcome is not None:
            return Finished(outcome, _needs_restart(trial), _lacked_memory(trial) and self._has_company, self._is_due())
        if not self._deferred:
            self._deadline = time.monotonic() + LONGEST_DEFERRAL_S
        self._deferred.append(trial)
        return Deferred(self._is_due())

    def time_next(self) -> Finished:
        trial = self._deferred.popleft()
        self._phases.alone = True
        outcome = trial.time()
        if not self._deferred:
            self._tidy(trial)
        self._phases.leave(staying_queued=bool(self._deferred))
        return Finished(outcome, _needs_restart(trial), _lacked_memory(trial), bool(self._deferred))

    def _is_due(self) -> bool:
        return bool(self._deferred) and (
            len(self._deferred) >= MOST_DEFERRED
            or time.monotonic() > self._deadline
            or sum(trial.held_bytes for trial in self._deferred) > self._share * DEFERRED_SHARE
            or self._phases.is_wanted_alone()
        )

    def _tidy(self, trial: Trial) -> None:
        if not _needs_restart(trial):
            self._runtime.release_memory(keeping_bytes=int(self._share * KEPT_SHARE))

    def _announce_arguments(self, args: str) -> None:
        self._channel.send_bytes(protocol.encode(Derived(args)))


def _needs_restart(trial: Trial) -> bool:
    return trial.cause not in (None, Cause.TOO_LARGE)


def _lacked_memory(trial: Trial) -> bool:
    return trial.cause in (Cause.TOO_LARGE, Cause.OUT_OF_MEMORY)


def _limit_memory(runtime: Runtime) -> None:
    """A kernel that takes all memory should get an error, or at worst be the one that the system kills."""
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
