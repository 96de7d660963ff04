"""A worker's turns on the device that it shares with other workers."""

import time
from multiprocessing.connection import Connection

import torch

from opgauge.records.job import LOADING, Phase
from opgauge.workers import protocol
from opgauge.workers.lock import DeviceLock, LockMode
from opgauge.workers.protocol import Paused, PhaseStarted


class DeviceTurns:
    """The gate that a worker passes at the start of each phase. It takes the device's lock and tells the supervisor.

    Most phases share the device, and divide the host's threads among its workers. Timing and autotuning have both
    to themselves. `lock` is None if no other worker can be using the device. `is_host` says that the device is the CPU.
    """

    def __init__(self, channel: Connection, lock: DeviceLock | None, workers: int, *, is_host: bool) -> None:
        # If true, every phase takes the device exclusively, as a job must that needs more than its share of memory.
        self.always_exclusive = False
        # If true, the next job starts in the turn that the last one had.
        self._is_staying = False
        self._channel = channel
        self._workers = workers
        self._lock = lock
        # A compiler takes a minute and an import of transformers takes seconds, and neither keeps a GPU busy.
        self._unlocked = (Phase.BUILDING,) if is_host else LOADING
        self._all_threads = torch.get_num_threads()
        self._held: LockMode | None = None
        self._announced: tuple[Phase | None, float] = (None, 0.0)

    def enter(self, phase: Phase) -> None:
        """Waits until the phase may start. Entering the same phase again serves as a heartbeat."""
        is_exclusive = self.always_exclusive or phase in (Phase.TIMING, Phase.TUNING)
        mode = LockMode.EXCLUSIVE if is_exclusive else LockMode.SHARED
        is_staying, self._is_staying = self._is_staying, False
        if phase in self._unlocked:
            if not is_staying:
                self.leave()
        elif self._lock is not None and mode is not self._held:
            self._announce(Phase.WAITING)
            self._lock.acquire(mode)
            self._held = mode
            if phase is not Phase.TUNING:
                torch.set_num_threads(max(self._all_threads // (1 if is_exclusive else self._workers), 1))
        self._announce(phase)

    def has_exclusive_waiter(self) -> bool:
        return self._lock is not None and self._lock.has_exclusive_waiter()

    def is_in_the_way(self) -> bool:
        """Whether other workers may be waiting for this one. One that has the device alone cannot see them."""
        return self._held is LockMode.EXCLUSIVE or (self._held is LockMode.SHARED and self.has_exclusive_waiter())

    def make_way(self) -> None:
        """Lets those workers have their turns, and then shares the device until the next phase starts."""
        assert self._lock is not None
        self._channel.send_bytes(protocol.encode(Paused(is_over=False)))
        self._lock.acquire(LockMode.SHARED)
        self._held = LockMode.SHARED
        self._channel.send_bytes(protocol.encode(Paused(is_over=True)))

    def stay(self) -> None:
        """Ends a job but not the turn. The kernel must be loaded, and the next order must be on its way."""
        self._announced, self._is_staying = (None, 0.0), True

    def leave(self, *, staying_queued: bool = False) -> None:
        """Ends the turn. `DeviceLock.release` explains `staying_queued`."""
        self._announced = (None, 0.0)
        if self._lock is not None:
            self._lock.release(staying_queued=staying_queued)
            self._held = None

    def _announce(self, phase: Phase) -> None:
        last, when = self._announced
        if phase is not last or time.monotonic() - when > protocol.HEARTBEAT_S:
            self._announced = (phase, time.monotonic())
            self._channel.send_bytes(protocol.encode(PhaseStarted(phase)))
