"""This module handles Ctrl-C, so that it ends the command cleanly at whatever moment it comes.

Python's KeyboardInterrupt is not enough by itself. An extension module that is being imported turns it into an
ImportError, DuckDB turns it into a RuntimeError, and a finaliser prints it and carries on.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opgauge.cli import EXIT_INTERRUPTED

# Long enough for a finaliser to have returned.
REPEAT_AFTER_S = 0.05


class Interrupts:
    """The process's handler of SIGINT. It exits at once, except in an `unwinding` block."""

    def __init__(self) -> None:
        self.was_pressed = False
        self._unwinds = False

    def install(self) -> None:
        # A shell starts a background command with the signal ignored, and it should stay so.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)
            sys.unraisablehook = self._on_unraisable

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """In this block Ctrl-C raises KeyboardInterrupt, so that workers are stopped and files are closed."""
        self._unwinds = True
        try:
            yield
        finally:
            self._unwinds = False

    def _on_signal(self, *_: object) -> None:
        if not self._unwinds:
            os._exit(EXIT_INTERRUPTED)
        self.was_pressed = True
        raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(REPEAT_AFTER_S, os.kill, (os.getpid(), signal.SIGINT)).start()
        elif not self.was_pressed:
            sys.__unraisablehook__(unraisable)
