"""Imports torch once, then forks one worker at a time, so that a fresh worker costs milliseconds.

It runs no kernel and touches no device. It outlives its parent only to kill the worker.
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
from typing import NoReturn

import psutil

from opgauge.workers.worker import serve

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(control_fd: int) -> NoReturn:
    """A byte with a socket starts a worker, and a bare byte kills it. Each end is answered with a code."""
    control = socket.socket(fileno=control_fd)
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    if sys.platform == "linux":
        # A process that leaves the worker's group, as a daemon does, still ends up as this one's child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.freeze()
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
                _become_worker(channels[0])
            os.close(channels[0])
            control.sendall(_see_out(pid, control, child_ended, wakeup).to_bytes(4, signed=True))
    os._exit(0)


def _see_out(pid: int, control: socket.socket, child_ended: socket.socket, wakeup: socket.socket) -> int:
    """Waits until the worker ends or the parent speaks or dies; then kills all that the worker started."""
    # Both sides set the group, so that it exists whichever runs first.
    with suppress(OSError):
        os.setpgid(pid, pid)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    while not (reaped := os.waitpid(pid, os.WNOHANG))[0]:
        if control in select.select([control, child_ended], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
            reaped = os.waitpid(pid, 0)
            break
        child_ended.recv(4096)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    _end_strays()
    return os.waitstatus_to_exitcode(reaped[1])


def _end_strays() -> None:
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for stray in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        stray.kill()


def _become_worker(channel_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(channel_fd, False)
        faulthandler.enable()
        # A cached helper module could hide an edit, and users' folders are theirs.
        sys.dont_write_bytecode = True
        with suppress(EOFError):
            serve(Connection(channel_fd))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
