"""The lock through which the workers on one device take turns. The system releases it when its holder dies."""

import fcntl
import os
import tempfile
import time
from enum import Enum, auto
from pathlib import Path


def lock_of_device(serial: str) -> str:
    """The path of a device's lock, which is the same for all of one user's runs on this machine."""
    return str(Path(tempfile.gettempdir(), f"opgauge-{os.getuid()}-{serial}"))


class LockMode(Enum):
    """A way to hold a device's lock: together with other workers, or alone."""

    SHARED = auto()
    EXCLUSIVE = auto()


class DeviceLock:
    """A readers-writer lock between processes, which prefers those that want it exclusively.

    With one `flock`, a stream of workers that share the device could keep out for ever a worker that wants to time.
    So a second file is a queue. Exclusive waiters hold it, and nobody starts to share the device until it is empty.
    """

    def __init__(self, path: str) -> None:
        self._device, self._queue = (
            os.open(f"{path}{suffix}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600) for suffix in ("", "-queue")
        )

    def acquire(self, mode: LockMode) -> None:
        """Gives up any hold that this process has, and waits for the new one."""
        if mode is LockMode.SHARED:
            self.release()
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._device, fcntl.LOCK_SH)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
        else:
            fcntl.flock(self._queue, fcntl.LOCK_SH)
            fcntl.flock(self._device, fcntl.LOCK_UN)
            fcntl.flock(self._device, fcntl.LOCK_EX)

    def release(self, *, staying_queued: bool = False) -> None:
        """Gives up the hold. With `staying_queued`, nobody starts to share the device before this process is back."""
        if staying_queued:
            fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_UN)
        if not staying_queued:
            fcntl.flock(self._queue, fcntl.LOCK_UN)

    def has_exclusive_waiter(self) -> bool:
        """Whether another process holds the lock exclusively, or is waiting to."""
        # A process on its way to a shared hold passes through the queue too, so one look is not enough.
        for pause_s in (0.001, 0):
            try:
                fcntl.flock(self._queue, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(pause_s)
            else:
                fcntl.flock(self._queue, fcntl.LOCK_UN)
                return False
        return True

    def close(self) -> None:
        os.close(self._device)
        os.close(self._queue)
