"""A worker's turns on its device."""

import time
from multiprocessing.connection import Connection

import torch

from opgauge.records.job import Phase
from opgauge.workers import protocol
from opgauge.workers.lock import DeviceLock
from opgauge.workers.protocol import Entered


class Phases:
    """Announces each phase, after waiting until it may use the device: shared, but alone to time or tune.

    With `alone` set it is always alone, for a job that needs more than its share of the memory.
    """

    def __init__(self, channel: Connection, lock: DeviceLock | None, workers: int) -> None:
        self.alone = False
        self._channel = channel
        self._workers = workers
        self._lock = lock
        self._all_threads = torch.get_num_threads()
        # None while it holds no lock.
        self._is_alone: bool | None = None
        self._announced: tuple[Phase | None, float] = (None, 0.0)

    def enter(self, phase: Phase) -> None:
        alone = self.alone or phase in (Phase.TIMING, Phase.TUNING)
        if phase is Phase.BUILDING:
            # A compiler takes a minute, and does not use the device.
            self.leave()
        elif self._lock is not None and alone != self._is_alone:
            self._announce(Phase.WAITING)
            (self._lock.take_alone if alone else self._lock.share)()
            self._is_alone = alone
            if phase is not Phase.TUNING:
                torch.set_num_threads(max(self._all_threads // (1 if alone else self._workers), 1))
        self._announce(phase)

    def is_wanted_alone(self) -> bool:
        return self._lock is not None and self._lock.is_wanted_alone()

    def leave(self, *, staying_queued: bool = False) -> None:
        self._announced = (None, 0.0)
        if self._lock is not None:
            self._lock.release(staying_queued=staying_queued)
            self._is_alone = None

    def _announce(self, phase: Phase) -> None:
        last, when = self._announced
        if phase is not last or time.monotonic() - when > protocol.HEARTBEAT_S:
            self._announced = (phase, time.monotonic())
            self._channel.send_bytes(protocol.encode(Entered(phase)))
