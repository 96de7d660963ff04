"""The worker's side of a confined child: it gives the orders, and trusts nothing in the replies."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from msgspec import structs

from opgauge.judge.candidate.confined import messages
from opgauge.judge.candidate.confined.arena import Arena
from opgauge.judge.candidate.confined.inside import serve
from opgauge.judge.candidate.confined.messages import Done, Entering, Failed, Order, Proceed, Staged, Stock
from opgauge.judge.candidate.confined.outputs import copied_from_host, copied_memories, rebuilt_outputs
from opgauge.judge.candidate.errors import is_out_of_memory
from opgauge.judge.candidate.interface import KernelError, Patched, StockWork
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import TORCH_DEVICES
from opgauge.records.errors import ChildEnded, UnmetNeed
from opgauge.records.job import Phase
from opgauge.records.timers import TimingMethod
from opgauge.runtimes.host_threads import rest_threads
from opgauge.runtimes.runtime import Runtime
from opgauge.sandbox.child import ConfinedChild
from opgauge.sandbox.support import CannotConfine
from opgauge.sandbox.usage import Limits

# Each request for the device starts the timeout anew. An honest load makes up to this many.
MOST_ENTERINGS = 3
# A child that runs for this much longer than it ever has lets other workers have the device.
PATIENCE_S = 0.25
_NO_REPLY = "sent something that is not a reply"


class Turns(Protocol):
    """The worker's hold on its device."""

    def enter(self, phase: Phase) -> None: ...

    def is_in_the_way(self) -> bool: ...

    def make_way(self) -> None: ...


@dataclass(frozen=True)
class Invoked:
    """What came of one order to call the kernel. The lists have an item for each of its calls."""

    done: Done
    outputs: list[list[object]]
    memories: list[list[torch.Tensor]]
    # How long witnessed calls took by the worker's clock.
    seconds: float


def fork_child() -> ConfinedChild:
    """Call this before the process opens a device, or reads a job or a secret."""
    return ConfinedChild(serve)


class Sandbox:
    """A confined child with its device open, and the arena through which it gets inputs. It serves one kernel."""

    def __init__(
        self,
        child: ConfinedChild,
        runtime: Runtime,
        scratch: Path,
        limits: Limits,
        *,
        turns: Turns | None = None,
        gpu: str | None = None,
        method: TimingMethod | None = None,
    ) -> None:
        if runtime.name not in TORCH_DEVICES or runtime.is_exclusive:
            cause = "is in exclusive-process mode" if runtime.is_exclusive else f"is {runtime.name}"
            raise CannotConfine(
                f"the device {cause}, and the sandbox needs the CPU or a GPU that two processes can use"
            )
        self.child, self.runtime = child, runtime
        # Whether the child was paused in the latest order, so that its own clock ran on without it.
        self.was_paused = False
        self.orders = 0
        self._limits, self._gates = limits, itertools.count(1)
        # A child is not paused while it opens its device.
        self._turns: Turns | None = None
        self._when_slow: Callable[[], None] | None = None
        self._patience_s = PATIENCE_S
        scratch.mkdir(parents=True, exist_ok=True)
        child.confine(Path(tempfile.mkdtemp(prefix="sandbox-", dir=scratch)), limits, uses_gpu=runtime.name == "cuda")
        try:
            self._arena = Arena(runtime.device, holds_outputs=runtime.launches)
            opened = self.order(messages.Open(runtime.name, gpu, method, limits.memory_bytes, self._arena.room))
            copied_memories(opened.calls[0], self._arena, copied_from_host(opened.calls[0], child.copy_out), [])
        except (ChildEnded, KernelError, RuntimeError) as error:
            raise CannotConfine(f"a confined process could not start: {error}") from None
        self._turns = turns

    def order(self, order: Order, staged: Callable[[], None] | None = None) -> Done:
        """Has the order carried out. `staged` is called between the two halves of witnessed calls."""
        self.orders += 1
        may_enter = isinstance(order, messages.Load) or getattr(order, "mode", None) == "watched"
        self.was_paused, reply = False, self._exchange(order)
        for _ in range(MOST_ENTERINGS if may_enter else 0):
            if isinstance(reply, Entering):
                if self._turns is not None:
                    self._turns.enter(Phase.TUNING if reply.is_tuning else Phase.KERNEL)
                reply = self._exchange(Proceed())
        if staged is not None and isinstance(reply, Staged):
            staged()
            staged, reply = None, self._exchange(Proceed())
        if isinstance(reply, Failed):
            raise self._error_of(reply, may_skip=isinstance(order, messages.Load))
        if not isinstance(reply, Done) or staged is not None:
            self.child.end(_NO_REPLY)
        return reply

    def invoke(
        self, order: messages.Invoke, calls: list[Call], output_bytes: int, earlier: list[torch.Tensor]
    ) -> Invoked:
        """Gives the child these calls' inputs, and then copies out all that it did with them.

        This fills in the order's `calls`, `room` and `gate`. `output_bytes` is what each call is expected to give.
        """
        arena, is_witnessed = self._arena, order.mode == "witnessed"
        laid_out = arena.lay_out(calls, output_bytes, hides=is_witnessed)
        arena.write(calls, laid_out, late=False)
        order = structs.replace(order, calls=laid_out, room=arena.room)
        if is_witnessed and self.runtime.launches:
            done, from_host, seconds = self._witness_on_device(order, arena.late_bytes(calls, laid_out))
        else:
            done = self.order(order, partial(arena.write, calls, laid_out, late=True) if is_witnessed else None)
            from_host, seconds = None, self.child.ran_s
        if order.mode == "peak":
            return Invoked(done, [], [], seconds)
        for call, arguments in zip(calls, laid_out, strict=True):
            arena.read(call, arguments)
        if is_witnessed:
            # Otherwise a kernel that should copy its input could name the input's own memory as its output's.
            arena.wipe()
        from_host = from_host or self._copied_from_host(done, len(calls))
        try:
            memories = [
                copied_memories(each, arena, own, earlier) for each, own in zip(done.calls, from_host, strict=True)
            ]
            return Invoked(done, list(map(rebuilt_outputs, done.calls, calls, memories)), memories, seconds)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            self.child.end("described outputs that cannot exist")

    def _copied_from_host(self, done: Done, calls: int) -> list[dict[int, torch.Tensor]]:
        nbytes = sum(memory.nbytes for each in done.calls for memory in each.memories)
        if len(done.calls) != calls or nbytes > self._limits.memory_bytes:
            self.child.end(_NO_REPLY)
        return [copied_from_host(each, self.child.copy_out) for each in done.calls]

    def _witness_on_device(
        self, order: messages.Invoke, late_bytes: torch.Tensor
    ) -> tuple[Done, list[dict[int, torch.Tensor]], float]:
        """A stopped child's work on a GPU goes on, and can write to the child's host memory too. So the clock runs
        from before the inputs are written until all outputs have been copied, and the child queues its calls
        beforehand behind a gate.
        """
        gate = next(self._gates)
        began: list[float] = []

        def reveal() -> None:
            if not began:
                began.append(time.perf_counter())
                self._arena.reveal(late_bytes, gate)
                self.runtime.synchronize()

        # A call that waits for the device would wait for the gate for ever, so a slow child has it opened early.
        self._when_slow = reveal
        try:
            done = self.order(structs.replace(order, gate=gate), reveal)
        finally:
            self._when_slow = None
            reveal()
        blocks = (each for call in done.calls for each in call.memories if each.place == "arena")
        self._arena.freeze(max((each.address + each.nbytes for each in blocks), default=0))
        from_host = self._copied_from_host(done, len(order.calls))
        self.runtime.synchronize()
        return done, from_host, time.perf_counter() - began[0]

    def _exchange(self, order: Order) -> messages.Reply:
        descriptor, self._arena.new_descriptor = self._arena.new_descriptor, None
        if descriptor is not None:
            self.child.shared_inodes = {*self.child.shared_inodes, os.fstat(descriptor).st_ino}
        rest_threads(self.runtime)
        if not isinstance(order, Proceed):
            self.runtime.synchronize()
        try:
            data = self.child.exchange(
                messages.encode(order), [] if descriptor is None else [descriptor], self._waiting
            )
        finally:
            if descriptor is not None:
                os.close(descriptor)
        if self.was_paused:
            self._patience_s = max(
                self._patience_s, PATIENCE_S + 2 * self.child.ran_s * isinstance(order, messages.Invoke)
            )
        try:
            reply: messages.Reply = messages.decode_reply(data)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            self.child.end(_NO_REPLY)
        return reply

    def _waiting(self, ran_s: float) -> None:
        if self._when_slow is not None:
            self._when_slow()
        if ran_s > self._patience_s and self._turns is not None and self._turns.is_in_the_way():
            self.was_paused = True
            self.child.pause(self._make_way)

    def _make_way(self) -> None:
        """Stopping a process does not stop its work on a GPU, which would then spoil the others' times."""
        if self._turns is not None and not self.runtime.is_busy_elsewhere():
            self._turns.make_way()

    def _error_of(self, failed: Failed, *, may_skip: bool) -> Exception:
        """A skip is in no score, so a child gets one only for all of its jobs, and not for the cases of its choice."""
        if failed.kind == "device fault":
            self.child.end(f"broke its device's context ({failed.message})")
        if failed.kind == "patched":
            return Patched(failed.message)
        if failed.kind == "unmet need" and may_skip:
            return UnmetNeed(failed.message)
        error = KernelError(failed.message, "raised" if failed.kind == "unmet need" else failed.kind)
        error.stock_work = stock_work_of(failed.stock)
        return error


def stock_work_of(stock: Stock | None) -> StockWork | None:
    return (
        None
        if stock is None
        else StockWork(share=stock.share, operators=stock.operators, is_fallback=stock.is_fallback)
    )
