"""What workers print, and how it is kept from filling the disk.

A worker's stdout and stderr are a temporary file, the spool, which C code and child processes inherit too. A pipe
would make a timed call wait for its reader, and a file never does. Several times a second the launcher copies what
is new to the log, and gives back the spool's disk space. Since nothing else writes to the log, the launcher can cut
the middle out of it without losing a line that arrives meanwhile.
"""

import ctypes
import fcntl
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from opgauge.records.text import QUOTED_CHARACTERS, crash_output

DRAIN_INTERVAL_S = 0.1
MAX_LOG_BYTES = 2 * 2**20
# A log that would pass that size is cut down to this much of its start, and as much of its end.
KEPT_BYTES = MAX_LOG_BYTES // 4
CUT_NOTICE = f"\n[opgauge dropped the middle of this log, to keep it under {MAX_LOG_BYTES // 2**20} MiB]\n".encode()
# This much of the spool's end stays readable. It must hold a whole dump of faulthandler's.
SPOOL_END_BYTES = 16 * QUOTED_CHARACTERS

_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2


def open_spool() -> IO[bytes]:
    """A new spool. It has no name, so the system removes it even if this process is killed."""
    spool = tempfile.TemporaryFile(buffering=0, prefix="opgauge-")  # noqa: SIM115
    # Writers must find its end even after it has been emptied.
    fcntl.fcntl(spool, fcntl.F_SETFL, os.O_APPEND)
    return spool


class SpoolDrain:
    """The reader of a spool, which moves its contents to the file `log`, or discards them if that is None."""

    def __init__(self, spool_fd: int, log: Path | None) -> None:
        self._spool, self._log = spool_fd, log
        # The offsets in the spool up to which it has been copied, and up to which its space has been given back.
        self._copied = self._freed = 0

    def copy(self) -> None:
        """Brings the log up to date."""
        size = os.fstat(self._spool).st_size
        if size < self._copied:
            # A shell's `> /dev/stderr` empties the file.
            self._copied = self._freed = 0
        if self._log is not None and size > self._copied:
            # A log that cannot be written is no reason to fail a kernel.
            with suppress(OSError):
                self._append_to(self._log, size)
        self._copied = size

    def free(self) -> None:
        """Gives back the disk space of what has been copied, once there is enough of it."""
        if self._copied - self._freed > MAX_LOG_BYTES:
            self._freed = self._copied - SPOOL_END_BYTES
            if not _punch_hole(self._spool, self._freed):
                # Unlike a hole, this loses whatever was printed in the instant since the copy.
                end = os.pread(self._spool, SPOOL_END_BYTES, self._freed)
                os.ftruncate(self._spool, 0)
                os.write(self._spool, end)
                self._copied, self._freed = len(end), 0

    def _append_to(self, path: Path, end: int) -> None:
        with path.open("a+b") as log:
            logged, new = log.tell(), end - self._copied
            if logged + new <= MAX_LOG_BYTES:
                log.write(os.pread(self._spool, new, self._copied))
                return
            first = os.pread(self._spool, max(KEPT_BYTES - logged, 0), self._copied)
            log.seek(max(logged - KEPT_BYTES, 0))
            last = log.read() + os.pread(self._spool, min(new, KEPT_BYTES), max(end - KEPT_BYTES, self._copied))
            log.truncate(min(logged, KEPT_BYTES))
            log.write(first + CUT_NOTICE + last[-KEPT_BYTES:])


def last_output(spool_fd: int, since: int) -> str:
    """The end of what was printed after the offset `since`, and the kernel's part of a crash's stack."""
    size = os.fstat(spool_fd).st_size
    start = max(since if since <= size else 0, size - SPOOL_END_BYTES)
    return crash_output(os.pread(spool_fd, SPOOL_END_BYTES, start).decode(errors="replace"))


def _punch_hole(fd: int, nbytes: int) -> bool:
    """Frees the start of a file without moving the rest. Returns whether the file system can do that."""
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    return sys.platform == "linux" and not ctypes.CDLL(None).fallocate(fd, mode, *map(ctypes.c_int64, (0, nbytes)))
