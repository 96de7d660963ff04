"""The first steps of a forked child, which confines itself before it runs anything that is not trusted."""

import ctypes
import faulthandler
import gc
import os
import resource
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from msgspec import Struct, msgpack

from opgauge.sandbox.environment import allowed_variables, private_variables
from opgauge.sandbox.files import readable_paths, restrict_files
from opgauge.sandbox.syscalls import restrict_syscalls
from opgauge.sandbox.usage import Limits

MOST_OPEN_FILES = 1024
_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522


class Terms(Struct, frozen=True, kw_only=True):
    """The parent's first message, which says how the child is to be confined."""

    home: str
    limits: Limits
    uses_gpu: bool


class Channel:
    """The child's end of its socket. A message is its length in four bytes, and then its bytes."""

    def __init__(self, line: socket.socket) -> None:
        self._line, self._messages = line, Connection(os.dup(line.fileno()))
        self._cores = os.sched_getaffinity(0)

    def receive(self) -> tuple[bytes, list[int]]:
        """A message, and the descriptors that came with the byte before it."""
        _, descriptors, _, _ = socket.recv_fds(self._line, 1, 1)
        message = self._messages.recv_bytes()
        # The parent has tied this thread to its own core.
        os.sched_setaffinity(0, self._cores)
        return message, descriptors

    def send(self, message: bytes) -> None:
        self._messages.send_bytes(message)


def become_child(line: socket.socket, output: int, main: Callable[[Channel], None]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _drop_descriptors(keeping=line.fileno(), output=output)
        channel = Channel(line)
        listener = _confine(msgpack.decode(channel.receive()[0], type=Terms))
        socket.send_fds(line, [b"c"], [listener])
        os.close(listener)
        main(channel)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _drop_descriptors(*, keeping: int, output: int) -> None:
    """Each is replaced and not closed, since objects that were inherited would close its number again."""
    gc.freeze()
    os.dup2(output, 1)
    os.dup2(output, 2)
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in {int(each.name) for each in Path("/proc/self/fd").iterdir()} - {1, 2, keeping, nothing}:
        os.dup2(nothing, descriptor, inheritable=descriptor == 0)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    faulthandler.enable()


def _confine(terms: Terms) -> int:
    home, readable = Path(terms.home), readable_paths()
    variables = allowed_variables(os.environ) | private_variables(home)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.path[:] = [each for each in sys.path if any(map(Path(each).resolve().is_relative_to, readable))]
    os.chdir(home)
    Path("/proc/self/oom_score_adj").write_text("1000")
    for kind, most in (
        (resource.RLIMIT_FSIZE, terms.limits.disk_bytes),
        (resource.RLIMIT_NOFILE, MOST_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    restrict_files(home, uses_gpu=terms.uses_gpu)
    _drop_capabilities()
    return restrict_syscalls()


def _drop_capabilities() -> None:
    """Landlock has set `no_new_privs`, so not even root gets them back by running a program."""
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, no_capabilities):
        raise OSError(ctypes.get_errno(), "capabilities cannot be dropped")
