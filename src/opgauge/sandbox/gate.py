"""The parent's answers when confined code asks to start, signal or adjust a process."""

import errno
import fcntl
import os
import signal
import struct
from contextlib import suppress
from ctypes import c_int

from opgauge.sandbox import syscalls
from opgauge.sandbox.usage import ProcessGroup

# `struct seccomp_notif` and `struct seccomp_notif_resp`, with their ioctls. pyseccomp wraps these only for the process
# that loaded the filter.
_REQUEST, _RECEIVE = struct.Struct("QIIiIQ6Q"), 0xC0502100
_RESPONSE, _SEND = struct.Struct("QqiI"), 0xC0182101
_CONTINUE = 1

_CLONE_THREAD = 0x10000
# CLONE_PARENT, and a flag for each kind of namespace.
_REFUSED_CLONE_FLAGS = 0x8000 | 0x20000 | 0x7E000000
_NAMES = {syscalls.number_of(name): name for name in (*syscalls.STARTING, *syscalls.SIGNALLING, *syscalls.ADJUSTING)}


class Gate:
    """The listener of a child's seccomp filter. It reads only arguments in registers, which the child cannot change."""

    def __init__(self, listener: int, group: ProcessGroup, most_tasks: int) -> None:
        self.listener = listener
        self._group, self._most_tasks = group, most_tasks
        # No fewer than there are. They are counted anew only when this reaches the limit.
        self._tasks = 1

    def answer(self) -> None:
        """Answers one waiting request. A signal may withdraw it at any moment."""
        with suppress(FileNotFoundError):
            received = fcntl.ioctl(self.listener, _RECEIVE, bytes(_REQUEST.size))
            ticket, _, _, number, _, _, *arguments = _REQUEST.unpack(received)
            error = self._refusal(_NAMES[number], arguments)
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(ticket, 0, -error, 0 if error else _CONTINUE))

    def _refusal(self, name: str, arguments: list[int]) -> int:
        """The error for the call, or 0 if it may go ahead."""
        if name in syscalls.STARTING:
            return self._refusal_to_start(arguments[0] if name == "clone" else signal.SIGCHLD)
        target, *others = (c_int(each).value for each in arguments)
        # No process may wake the others while the parent has stopped them.
        if name in syscalls.SIGNALLING and others[name == "tgkill"] == signal.SIGCONT:
            return errno.EPERM
        if target <= 0:
            return 0 if target in (0, -self._group.leader) else errno.EPERM
        try:
            return 0 if os.getpgid(target) == self._group.leader else errno.EPERM
        except ProcessLookupError:
            return errno.ESRCH

    def _refusal_to_start(self, flags: int) -> int:
        if flags & _REFUSED_CLONE_FLAGS or flags & 0xFF not in (0, signal.SIGCHLD):
            return errno.EPERM
        if self._tasks >= self._most_tasks:
            self._tasks = self._group.tasks()
        if self._tasks >= self._most_tasks:
            return errno.EAGAIN
        self._tasks += 1
        self._group.has_forked |= not flags & _CLONE_THREAD
        return 0
