"""Lets processes compile side by side, and gives one the machine to itself while it times."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# The work that the others have already queued on the GPU ends within this time.
DRAIN_S = 0.25


class Turns:
    """The processes that `run` has started. Each is a process group, and has a file in this folder while it lives."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._children = folder, list[subprocess.Popen[bytes]]()
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, command: Sequence[str], log: IO[str]) -> None:
        with self._locked():
            self._children.append(child := subprocess.Popen(command, stderr=log, start_new_session=True))
            own = (self._folder / f"{child.pid}.group").open("w")
            fcntl.flock(own, fcntl.LOCK_EX)
        with own:
            child.wait()
        # It may have died during its turn.
        with self._locked():
            self._signal_others(signal.SIGCONT)

    def end_all(self) -> None:
        for child in self._children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses the others. Waiting for them instead would cost a whole compilation at every turn."""
        with self._locked():
            self._signal_others(signal.SIGSTOP)
            try:
                time.sleep(DRAIN_S)
                yield
            finally:
                self._signal_others(signal.SIGCONT)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._folder / "turn.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _signal_others(self, number: int) -> None:
        for file in self._folder.glob("*.group"):
            if int(file.stem) != os.getpgrp() and _is_held(file):
                with suppress(ProcessLookupError):
                    os.killpg(int(file.stem), number)


def _is_held(file: Path) -> bool:
    """Otherwise its process has ended, and its number may be a stranger's by now."""
    with file.open() as opened, suppress(BlockingIOError):
        fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True
