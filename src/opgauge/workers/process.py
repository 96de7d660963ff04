"""The parent's handle on a launcher process and on the worker that it has forked."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec

from opgauge.workers import protocol

# The parent's import path travels along, as with multiprocessing, but its main module is not run again.
_LAUNCH = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from opgauge.workers.launcher import main; main(int(sys.argv[1]))"
)
# A killed worker can take this long to give back a GPU.
EXIT_WAIT_S = 30
LOG_TAIL_BYTES = 600
# Kernels are often written by the models that these unlock.
_IS_A_KEY = re.compile(r"(ANTHROPIC|OPENAI)_\w*(KEY|TOKEN|SECRET|HEADERS)")


class WorkerDied(Exception):
    pass


class WorkerProcess:
    """One worker at a time, each fresh. What workers print is appended to `log`, which `keeps_log` of earlier ones."""

    def __init__(self, log: Path, *, keeps_log: bool = True) -> None:
        self.log = log
        self._keeps_log = keeps_log
        self._channel: Connection | None = None
        self._log_mark = 0
        self._heard = False
        self._closed = False
        self._launch()

    @property
    def is_running(self) -> bool:
        return self._channel is not None

    def start(self) -> None:
        if self._closed:
            raise WorkerDied
        if not self._keeps_log:
            os.truncate(self.log, 0)
        if self._launcher.poll() is not None:
            self._control.close()
            self._launch()
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"s"], [theirs.fileno()])
        self._channel = Connection(ours.detach())

    def send(self, message: object) -> None:
        assert self._channel is not None
        self._log_mark = self.log.stat().st_size
        # If it is dead, the next `receive` says so.
        with suppress(ConnectionError):
            self._channel.send_bytes(protocol.encode(message))

    def receive(self, limit_s: float | None) -> protocol.Report:
        """Raises TimeoutError or WorkerDied."""
        assert self._channel is not None
        ready = wait([self._channel, self._control], limit_s)
        if not ready:
            raise TimeoutError
        if self._channel not in ready:
            raise WorkerDied
        self._heard = True
        try:
            report: protocol.Report = protocol.decode_report(self._channel.recv_bytes())
        except (EOFError, OSError, msgspec.DecodeError):
            raise WorkerDied from None
        return report

    def stop(self) -> int:
        """Ends the worker and all that it started. Returns its exit code, or minus the signal."""
        assert self._channel is not None
        code = b""
        with suppress(OSError):
            self._control.sendall(b"k")
            if wait([self._control], EXIT_WAIT_S):
                code = self._control.recv(4, socket.MSG_WAITALL)
        self._channel.close()
        self._channel = None
        if len(code) == 4:
            return int.from_bytes(code, signed=True)
        self._launcher.kill()
        return self._launcher.wait()

    def last_output(self) -> str:
        """The end of what was printed since the last message to the worker."""
        with self.log.open("rb") as file:
            file.seek(max(self._log_mark, self.log.stat().st_size - 16 * LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
        # A fault's dump goes on through the judge's own frames and every loaded extension.
        head, fault, dump = text.partition("Fatal Python error")
        frames = dump.split(f'  File "{Path(__file__).parents[1] / "judge"}')[0].split("Extension modules")[0]
        return (head[-LOG_TAIL_BYTES:] + fault + frames[:LOG_TAIL_BYTES]).strip()

    def interrupt(self) -> None:
        """Ends it for good, without waiting. Safe while another thread is in `receive`, which sees the worker die."""
        self._closed = True
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.interrupt()
        with suppress(subprocess.TimeoutExpired):
            # Until it has answered it is still importing torch, and there is nothing to wait for.
            self._launcher.wait(EXIT_WAIT_S if self._heard else 0)
        self._launcher.kill()
        self._launcher.wait()

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs, self.log.open("ab") as log:
            self._launcher = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-c",
                    _LAUNCH,
                    str(theirs.fileno()),
                    json.dumps(sys.path, default=str),
                ],
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in os.environ.items() if not _IS_A_KEY.fullmatch(name)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the parent alone, or it would be blamed on the kernel that was running.
                start_new_session=True,
            )
