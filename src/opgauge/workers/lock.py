"""The lock that workers on one device share. The system releases it when its holder dies."""

import fcntl
import os
import tempfile
import time
from pathlib import Path


def lock_of_device(serial: str) -> str:
    """The same for all of one user's runs on this machine."""
    return str(Path(tempfile.gettempdir(), f"opgauge-{os.getuid()}-{serial}"))


class DeviceLock:
    """Held by many at once, or by one alone.

    Those who want it alone join a queue, and nobody starts to share it until that queue is empty.
    """

    def __init__(self, path: str) -> None:
        self._device, self._queue = (
            os.open(f"{path}{suffix}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600) for suffix in ("", "-queue")
        )

    def share(self) -> None:
        self.release()
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._device, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def take_alone(self) -> None:
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._device, fcntl.LOCK_EX)

    def release(self, *, staying_queued: bool = False) -> None:
        if staying_queued:
            fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_UN)
        if not staying_queued:
            fcntl.flock(self._queue, fcntl.LOCK_UN)

    def is_wanted_alone(self) -> bool:
        """By another. It asks twice, because one who is only on the way to sharing it passes through the queue."""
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
