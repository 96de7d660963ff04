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

from opgauge.sandbox.environment import allowed_variables
from opgauge.workers import protocol
from opgauge.workers.cancellation import Cancellation, Cancelled
from opgauge.workers.output import last_output, open_spool

# The launcher gets the parent's import path, as with multiprocessing, but does not run its main module again.
# Collecting garbage would take a tenth of the time that it spends importing torch.
_LAUNCH = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[2]); "
    "from opgauge.workers.launcher import main; main(int(sys.argv[1]), *sys.argv[3:5], preloads=bool(sys.argv[5]))"
)
# A killed worker can take this long to give back a GPU.
EXIT_WAIT_S = 30
# Kernels are often written by language models, and must not see the keys to those models' APIs or to a service.
_IS_A_KEY = re.compile(r"(ANTHROPIC|OPENAI)_\w*(KEY|TOKEN|SECRET|HEADERS)|OPGAUGE_TOKEN")


def worker_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _IS_A_KEY.fullmatch(name)}


def survives_fork(device: str | None) -> bool:
    """Whether a forked process can open the device. On macOS WebGPU is Metal, which aborts in one."""
    return not (device == "webgpu" and sys.platform == "darwin")


class WorkerDied(Exception):
    """The error raised when a worker has ended, or has sent something that is not a report."""


class WorkerProcess:
    """A launcher and the workers that it forks, one at a time. What they print is added to `log`, if there is one."""

    def __init__(
        self, log: Path | None, device: str | None = None, *, sandbox: bool = False, preloads_triton: bool = False
    ) -> None:
        self._preloads_triton = preloads_triton
        self._log, self._mode = log, "sandbox" if sandbox else "" if survives_fork(device) else "exec"
        if log is not None:
            # A log that cannot be written is an error now, before any job has run.
            log.open("ab").close()
        self._channel: Connection | None = None
        # The size of the spool when the worker was last sent a message.
        self._spool_mark = 0
        self._has_answered = False
        self._closed = False
        self._launch()

    @property
    def is_running(self) -> bool:
        return self._channel is not None

    def start(self) -> None:
        """Has a fresh worker forked, by a new launcher if the last one has died."""
        if self._closed:
            raise WorkerDied
        if self._launcher.poll() is not None:
            self._control.close()
            self._spool.close()
            self._launch()
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"s"], [theirs.fileno()])
        self._channel = Connection(ours.detach())

    def send(self, message: object) -> None:
        assert self._channel is not None
        self._spool_mark = os.fstat(self._spool.fileno()).st_size
        # If the worker is dead, the next `receive` says so.
        with suppress(ConnectionError):
            self._channel.send_bytes(protocol.encode(message))

    def receive(self, limit_s: float | None, cancellation: Cancellation | None = None) -> protocol.Report:
        """Waits up to `limit_s` for the worker's next report, or raises TimeoutError, WorkerDied or Cancelled."""
        assert self._channel is not None
        alarms = [cancellation.fileno()] if cancellation else []
        ready = wait([self._channel, self._control, *alarms], limit_s)
        if any(alarm in ready for alarm in alarms):
            raise Cancelled
        if not ready:
            raise TimeoutError
        if self._channel not in ready:
            raise WorkerDied
        self._has_answered = True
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
        return last_output(self._spool.fileno(), self._spool_mark)

    def interrupt(self) -> None:
        """Tells the launcher to end, without waiting. A thread that is in `receive` then sees the worker die."""
        self._closed = True
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.interrupt()
        with suppress(subprocess.TimeoutExpired):
            # Until a worker has answered, the launcher is still importing torch and has nothing to clean up.
            self._launcher.wait(EXIT_WAIT_S if self._has_answered else 0)
        self._launcher.kill()
        self._launcher.wait()

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        self._spool = open_spool()
        with theirs:
            self._launcher = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-c",
                    _LAUNCH,
                    str(theirs.fileno()),
                    json.dumps(sys.path, default=str),
                    str(self._log or ""),
                    self._mode,
                    "triton" if self._preloads_triton else "",
                ],
                pass_fds=[theirs.fileno()],
                # A confined child is a fork, and has in its memory every variable that the launcher started with.
                env=allowed_variables(os.environ) if self._mode == "sandbox" else worker_variables(),
                stdin=subprocess.DEVNULL,
                stdout=self._spool,
                stderr=self._spool,
                # Ctrl-C is for the parent alone, or it would be blamed on the kernel that was running.
                start_new_session=True,
            )
