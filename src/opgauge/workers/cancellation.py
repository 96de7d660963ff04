"""The signal by which another thread makes a supervisor give up the kernel that it is judging."""

import socket
import threading
from collections import deque
from contextlib import suppress

from opgauge.records.result import Outcome

CANCELLED = Outcome(status="skipped", message="cancelled")
# A slot has one kernel at a time, so only a request that was overtaken by a later one needs any memory at all.
TICKETS_KEPT = 16


class Cancelled(Exception):
    """The error raised in place of a worker's report, once its kernel has been cancelled."""


class Cancellation:
    """A descriptor that is readable while the slot's current kernel is a cancelled one.

    A request comes from another thread, or through Ray, so it may arrive before its kernel does or after the slot has
    moved on. It therefore names the kernel's ticket, and can never end another kernel.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._lock = threading.Lock()
        self._current: int | None = None
        self._requested: deque[int] = deque(maxlen=TICKETS_KEPT)
        self._is_readable = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def follow(self, ticket: int) -> None:
        """Notes which kernel the slot has now."""
        with self._lock:
            self._current = ticket
            self._update()

    def request(self, ticket: int) -> None:
        with self._lock:
            self._requested.append(ticket)
            self._update()

    def close(self) -> None:
        with self._lock:
            self._reader.close()
            self._writer.close()

    def _update(self) -> None:
        is_cancelled = self._current in self._requested
        # A request may come after `close`.
        with suppress(OSError):
            if is_cancelled and not self._is_readable:
                self._writer.send(b"c")
            elif self._is_readable and not is_cancelled:
                self._reader.recv(1)
        self._is_readable = is_cancelled
