"""The parent's handle on a confined child."""

import ctypes
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

from msgspec import msgpack

from opgauge.records.errors import ChildEnded
from opgauge.records.text import describe_exit
from opgauge.sandbox.gate import Gate
from opgauge.sandbox.inside import Channel, Terms, become_child
from opgauge.sandbox.support import CannotConfine
from opgauge.sandbox.usage import Limits, ProcessGroup, file_sizes

# The child's use of memory and disk is measured each time that it has run for this long.
MEASURE_EVERY_S = 0.1
MOST_MESSAGE_BYTES = 2**24
KEPT_OUTPUT_BYTES = 2**14
# A process in `vfork` cannot stop until its new child has gone on, so after this long they are all let run again.
LONGEST_STOPPING_S = 0.05

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t


class ConfinedChild:
    """A forked child that confines itself and then runs `main`.

    It runs only during `exchange`. At all other times it is stopped, with every process that it has started. So it
    cannot slow the parent's work, see what the parent writes to shared memory, or change what the parent reads.
    A fork has all of its parent's memory, so make one before the parent has learnt anything that is secret.
    """

    def __init__(self, main: Callable[[Channel], None]) -> None:
        # How long the child ran in the latest exchange, by the parent's clock.
        self.ran_s = 0.0
        # The inodes of the files that the parent has shared, which do not count as the child's.
        self.shared_inodes: set[int] = set()
        self._line, theirs = socket.socketpair()
        self._output, their_output = os.pipe()
        if (pid := os.fork()) == 0:
            become_child(theirs, their_output, main)
        with suppress(OSError):
            os.setpgid(pid, pid)
        theirs.close()
        os.close(their_output)
        os.set_blocking(self._output, False)
        self._pid, self._ended, self._group = pid, os.pidfd_open(pid), ProcessGroup(pid)
        self._gate: Gate | None = None
        self._events = select.poll()
        self._printed, self._unmeasured_s = b"", 0.0
        self._ending: str | None = None

    @property
    def pid(self) -> int:
        return self._pid

    @property
    def is_alive(self) -> bool:
        return self._ending is None

    def confine(self, home: Path, limits: Limits, *, uses_gpu: bool) -> None:
        """Waits until the child is confined. `home` is the one folder in which it may write."""
        self._home, self._limits = home, limits
        self._line.sendall(_framed(msgpack.encode(Terms(home=str(home), limits=limits, uses_gpu=uses_gpu))))
        _, listeners, _, _ = socket.recv_fds(self._line, 1, 1)
        if not listeners:
            self._copy_output()
            raise CannotConfine(self._printed.decode(errors="replace").strip().rpartition("\n")[2])
        self._gate = Gate(listeners[0], self._group, limits.tasks)
        self._line.setblocking(False)
        for descriptor in (self._line, self._output, self._ended, self._gate.listener):
            self._events.register(descriptor, select.POLLIN)

    def exchange(
        self, message: bytes, descriptors: Sequence[int] = (), waiting: Callable[[float], None] = lambda _: None
    ) -> bytes:
        """Sends a message and lets the child run until it has replied. Raises ChildEnded if it never will.

        Meanwhile `waiting` is told, about ten times a second, for how long the child has run. It may call `pause`.
        """
        if self._ending is not None:
            raise ChildEnded(self._ending)
        with self._on_one_core():
            return self._exchange(message, descriptors, waiting)

    def _exchange(self, message: bytes, descriptors: Sequence[int], waiting: Callable[[float], None]) -> bytes:
        unsent, reply, self._printed = memoryview(_framed(message)), bytearray(), b""
        with suppress(ConnectionError):
            unsent = unsent[socket.send_fds(self._line, [unsent], descriptors) if descriptors else self._send(unsent) :]
        self._began = measured = time.perf_counter()
        os.killpg(self._pid, signal.SIGCONT)
        while len(reply) < 4 or len(reply) < 4 + (size := int.from_bytes(reply[:4])):
            self._events.modify(self._line, select.POLLIN | (select.POLLOUT if unsent else 0))
            if self._attend(MEASURE_EVERY_S):
                unsent = unsent[self._send(unsent) :] if unsent else unsent
                self._receive(reply)
            if time.perf_counter() - measured > MEASURE_EVERY_S:
                self._enforce_limits()
                waiting(time.perf_counter() - self._began)
                measured = time.perf_counter()
        self._stop()
        self.ran_s = (now := time.perf_counter()) - self._began
        self._unmeasured_s += now - measured
        if self._unmeasured_s > MEASURE_EVERY_S:
            self._enforce_limits()
        return bytes(reply[4 : 4 + size])

    def pause(self, meanwhile: Callable[[], None]) -> None:
        """Stops the child in the middle of an exchange. That time does not count as the child's."""
        self._stop()
        paused = time.perf_counter()
        meanwhile()
        self._began += time.perf_counter() - paused
        os.killpg(self._pid, signal.SIGCONT)

    def copy_out(self, address: int, nbytes: int, destination: int) -> None:
        """Copies a part of the stopped child's memory to an address in this process."""
        while nbytes:
            ours, theirs = ((ctypes.c_size_t * 2)(start, nbytes) for start in (destination, address))
            one = ctypes.c_ulong(1)
            if (copied := _libc.process_vm_readv(self._pid, ours, one, theirs, one, ctypes.c_ulong(0))) <= 0:
                self.end(f"named memory that cannot be read ({os.strerror(ctypes.get_errno())})")
            address, destination, nbytes = address + copied, destination + copied, nbytes - copied

    def end(self, ending: str) -> NoReturn:
        """Kills the child. `ending` completes a sentence that starts with "the kernel's process"."""
        self.close()
        self._ending = ending
        raise ChildEnded(ending, self._printed.decode(errors="replace"))

    def close(self) -> int:
        """Kills the child and all that it started, and gives its exit code."""
        if self._ending is not None:
            return 0
        self._ending = "was closed"
        os.killpg(self._pid, signal.SIGKILL)
        _, status = os.waitpid(self._pid, 0)
        self._copy_output()
        self._line.close()
        for descriptor in (self._output, self._ended, *([self._gate.listener] if self._gate else [])):
            os.close(descriptor)
        return os.waitstatus_to_exitcode(status)

    @contextmanager
    def _on_one_core(self) -> Iterator[None]:
        """Has the child wake on this core, and this thread after it. An idle core is slow to wake, and has cold caches.

        The child frees itself at once, so that its threads can spread.
        """
        cores, here = os.sched_getaffinity(0), {_libc.sched_getcpu()}
        for pid in (0, self._pid):
            os.sched_setaffinity(pid, here)
        try:
            yield
        finally:
            os.sched_setaffinity(0, cores)

    def _attend(self, timeout_s: float) -> bool:
        """Waits for the child to do something, and says whether its socket is ready."""
        assert self._gate is not None
        ready = dict(self._events.poll(1000 * timeout_s))
        if self._output in ready:
            self._copy_output()
        if self._ended in ready:
            self.end(describe_exit(self.close()))
        if ready.get(self._gate.listener, 0) & select.POLLIN:
            self._gate.answer()
        return self._line.fileno() in ready

    def _send(self, data: memoryview) -> int:
        with suppress(BlockingIOError, ConnectionError):
            return self._line.send(data)
        return 0

    def _receive(self, reply: bytearray) -> None:
        with suppress(BlockingIOError, ConnectionError):
            if not (received := self._line.recv(2**16)):
                # A process that is exiting closes its socket a moment before it has ended.
                has_ended = select.select([self._ended], [], [], 1)[0]
                self.end(describe_exit(self.close()) if has_ended else "closed its socket")
            reply += received
        if len(reply) >= 4 and int.from_bytes(reply[:4]) > MOST_MESSAGE_BYTES:
            self.end("sent something that is not a reply")

    def _copy_output(self) -> None:
        with suppress(BlockingIOError):
            if not (printed := os.read(self._output, 2**16)):
                with suppress(KeyError):
                    self._events.unregister(self._output)
            self._printed = (self._printed + printed)[-KEPT_OUTPUT_BYTES:]
            os.write(1, printed)

    def _stop(self) -> None:
        """The system reports a stop only once every thread has stopped."""
        options = os.WSTOPPED | os.WEXITED | os.WNOWAIT
        while True:
            os.killpg(self._pid, signal.SIGSTOP)
            deadline = time.perf_counter() + LONGEST_STOPPING_S
            while time.perf_counter() < deadline:
                if state := os.waitid(os.P_PID, self._pid, options | (os.WNOHANG if self._group.has_forked else 0)):
                    if state.si_code != os.CLD_STOPPED:
                        self.end(describe_exit(self.close()))
                    return
                time.sleep(1e-5)
            os.killpg(self._pid, signal.SIGCONT)
            self._enforce_limits()
            self._attend(0.001)

    def _enforce_limits(self) -> None:
        limits, self._unmeasured_s = self._limits, 0.0
        if self._group.memory_bytes(enough=limits.memory_bytes) > limits.memory_bytes:
            self.end(f"was ended for taking over {limits.memory_bytes / 2**30:.3g} GiB of memory")
        unnamed = sum(size for inode, size in self._group.unnamed_files().items() if inode not in self.shared_inodes)
        try:
            is_over = any(total > limits.disk_bytes for total in accumulate(file_sizes(self._home), initial=unnamed))
        except OSError as error:
            self.end(f"was ended for making files that cannot be measured ({error.strerror})")
        if is_over:
            self.end(f"was ended for writing over {limits.disk_bytes / 2**30:.3g} GiB of files")


def _framed(message: bytes) -> bytes:
    return b"m" + len(message).to_bytes(4) + message
