"""These are the command's stdout and stderr, either of which may be full, closed, or a pipe that nobody reads."""

import io
import logging
import os
import select
import sys
from typing import Any

from opgauge.report.text import escape_controls


class Output(io.FileIO):
    """An output stream that keeps its first error in `failure` and drops what follows, and never raises.

    A run thus goes on when its progress bar cannot be written, and the exit status says afterwards that text was lost.
    """

    def __init__(self, descriptor: int) -> None:
        try:
            os.fstat(descriptor)
        except OSError:
            # It is closed, so the next file to be opened would get its number, and our text. Writes to this one fail.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
        super().__init__(descriptor, "w", closefd=False)
        self.failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        while self.failure is None:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                select.select([], [self], [])
            except OSError as error:
                self.failure = error
        return len(data)


def guard_streams() -> tuple[Output, Output]:
    """Puts an `Output` under `sys.stdout` and another under `sys.stderr`, and returns the two."""
    out, err = Output(1), Output(2)
    # JSON Lines is UTF-8 whatever the locale, and a file's name need not be valid text.
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(out), "utf-8", "backslashreplace", line_buffering=out.isatty())
    encoding = getattr(sys.stderr, "encoding", None)
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(err), encoding, "backslashreplace", line_buffering=True)
    return out, err


def tell(message: str) -> None:
    """Prints a message for the user on stderr."""
    print(_prefixed(message), file=sys.stderr, flush=True)


def show_log() -> None:
    """Prints the log's records as `tell` prints a message."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MessageFormatter())
    logging.basicConfig(handlers=[handler])


class _MessageFormatter(logging.Formatter):
    """A formatter that gives log records the form of the command's other messages."""

    def format(self, record: logging.LogRecord) -> str:
        return _prefixed(record.getMessage())


def _prefixed(message: str) -> str:
    return f"opgauge: {escape_controls(message)}"
