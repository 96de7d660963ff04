"""A worker: judges the jobs that it is sent, one at a time, until it is killed."""

import fcntl
import os
import resource
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch

from opgauge.judge.trial import Trial
from opgauge.model.errors import OpgaugeError
from opgauge.model.job import HUGE_EDGES, Phase
from opgauge.runtimes import open_runtime
from opgauge.runtimes.runtime import Runtime
from opgauge.workers import protocol
from opgauge.workers.protocol import Derived, Entered, Finished, Ready, Refused, Setup

# A worker may take this share of the memory that was free when it started.
MEMORY_SHARE = 0.9
# Judging a half-precision case takes up to about this many times its own bytes.
JUDGING_FACTOR = 20


def serve(channel: Connection) -> None:
    setup = protocol.decode_setup(channel.recv_bytes())
    phases = _Phases(channel, setup)
    try:
        runtime = open_runtime(setup.device)
    except OpgaugeError as error:
        channel.send_bytes(protocol.encode(Refused(str(error))))
        return
    report: protocol.Report = Ready(runtime.environment())
    phases.enter(Phase.REFERENCE)
    runtime.synchronize()
    _limit_memory(runtime)
    capacity = runtime.free_bytes()
    while True:
        phases.leave()
        channel.send_bytes(protocol.encode(report))
        job = protocol.decode_job(channel.recv_bytes())
        phases.alone = job.edge in HUGE_EDGES or job.case.nbytes * JUDGING_FACTOR * setup.workers > capacity
        trial = Trial(job, runtime, phases.enter, lambda args: channel.send_bytes(protocol.encode(Derived(args))))
        report = Finished(trial.judge(), trial.spoiled)
        if not trial.spoiled:
            runtime.release_memory()


class _Phases:
    """Announces each phase, after waiting until it may use the device: shared, but alone when timing.

    With `alone` set it is always alone, for a job that needs more than its share of the memory.
    """

    def __init__(self, channel: Connection, setup: Setup) -> None:
        self.alone = False
        self._channel = channel
        self._workers = setup.workers
        self._lock = os.open(setup.lock, os.O_RDWR | os.O_CREAT, 0o666) if setup.workers > 1 else None
        self._all_threads = torch.get_num_threads()
        self._held = fcntl.LOCK_UN
        self._announced: tuple[Phase | None, float] = (None, 0.0)

    def enter(self, phase: Phase) -> None:
        needed = fcntl.LOCK_EX if self.alone or phase is Phase.TIMING else fcntl.LOCK_SH
        if self._lock is not None and needed != self._held:
            self._announce(Phase.WAITING)
            fcntl.flock(self._lock, needed)
            self._held = needed
            torch.set_num_threads(max(self._all_threads // (1 if needed == fcntl.LOCK_EX else self._workers), 1))
        self._announce(phase)

    def leave(self) -> None:
        self._announced = (None, 0.0)
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._held = fcntl.LOCK_UN

    def _announce(self, phase: Phase) -> None:
        last, when = self._announced
        if phase is not last or time.monotonic() - when > protocol.HEARTBEAT_S:
            self._announced = (phase, time.monotonic())
            self._channel.send_bytes(protocol.encode(Entered(phase)))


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
