"""The launcher, a process that imports torch once and forks one worker at a time, each in a few milliseconds.

It runs no kernel and touches no device, since a CUDA context would not survive the fork. It also keeps its workers'
log. If its parent dies, it kills the worker and ends.
"""

import ctypes
import faulthandler
import gc
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from opgauge.workers.output import DRAIN_INTERVAL_S, SpoolDrain
from opgauge.workers.preload import preload_triton, preload_tritons_driver
from opgauge.workers.worker import prepare_sandbox, serve

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RESTART = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from opgauge.workers.launcher import become_worker; become_worker(int(sys.argv[1]))"
)


def main(control_fd: int, log: str, mode: str, *, preloads: bool) -> NoReturn:
    """Serves the parent on the socket `control_fd`. `log` is the path of the log, or is empty if none is kept.

    A byte that carries a socket starts a worker, which talks on that socket. A bare byte kills the worker. However
    a worker ends, the parent is sent its exit code. In the `mode` "exec", each worker starts Python anew after the
    fork. In "sandbox", each runs its kernel in a confined child. If it `preloads`, each finds Triton imported.
    """
    drain = SpoolDrain(sys.stdout.fileno(), Path(log) if log else None)
    control = socket.socket(fileno=control_fd)
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    if sys.platform == "linux":
        # A process that leaves the worker's group, as a daemon does, still ends up as this one's child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if mode == "sandbox":
        prepare_sandbox()
    if preloads:
        preload_triton()
    if preloads and mode == "sandbox":
        preload_tritons_driver()
    gc.freeze()
    gc.enable()
    with suppress(ConnectionError):
        while True:
            request, channels, _, _ = socket.recv_fds(control, 1, 1)
            if not request:
                break
            if not channels:
                continue
            if (pid := os.fork()) == 0:
                for inherited in (control, child_ended, wakeup):
                    inherited.close()
                become_worker(channels[0], mode)
            os.close(channels[0])
            code = _wait_for_worker(pid, control, child_ended, wakeup, drain)
            control.sendall(code.to_bytes(4, signed=True))
    os._exit(0)


def _wait_for_worker(
    pid: int, control: socket.socket, child_ended: socket.socket, wakeup: socket.socket, drain: SpoolDrain
) -> int:
    """Waits until the worker ends or the parent speaks or dies, and then kills all that the worker started."""
    # Both sides set the group, so that it exists whichever runs first.
    with suppress(OSError):
        os.setpgid(pid, pid)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    while not (reaped := os.waitpid(pid, os.WNOHANG))[0]:
        ready, _, _ = select.select([control, child_ended], [], [], DRAIN_INTERVAL_S)
        if control in ready:
            os.kill(pid, signal.SIGKILL)
            reaped = os.waitpid(pid, 0)
            break
        if child_ended in ready:
            child_ended.recv(4096)
        drain.copy()
        drain.free()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    _kill_descendants()
    drain.copy()
    return os.waitstatus_to_exitcode(reaped[1])


def _kill_descendants() -> None:
    """Kills and reaps every process that is left below this one."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for descendant in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()


def become_worker(channel_fd: int, mode: str = "") -> NoReturn:
    try:
        os.setpgid(0, 0)
        if mode == "exec":
            os.set_inheritable(channel_fd, True)
            os.execv(sys.executable, [sys.executable, "-u", "-P", "-c", _RESTART, str(channel_fd), *map(str, sys.path)])
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(channel_fd, False)
        faulthandler.enable()
        # Cached bytecode could hide an edit to a kernel's helper, and would litter the user's folders.
        sys.dont_write_bytecode = True
        with suppress(EOFError):
            serve(Connection(channel_fd), confines=mode == "sandbox")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
