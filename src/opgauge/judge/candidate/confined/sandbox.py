"""The worker's side of a confined child: it gives the orders, and trusts nothing in the replies."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import torch

from opgauge.judge.candidate.confined import messages
from opgauge.judge.candidate.confined.arena import Arena
from opgauge.judge.candidate.confined.inside import serve
from opgauge.judge.candidate.confined.messages import Done, Entering, Failed, Mode, Order, Proceed, Staged, Stock
from opgauge.judge.candidate.confined.outputs import copied_memories, rebuilt_outputs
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
        self._limits, self._turns, self._arena = limits, turns, Arena()
        self._patience_s = PATIENCE_S
        scratch.mkdir(parents=True, exist_ok=True)
        child.confine(Path(tempfile.mkdtemp(prefix="sandbox-", dir=scratch)), limits, uses_gpu=runtime.name == "cuda")
        try:
            opened = self.order(messages.Open(runtime.name, gpu, method, limits.memory_bytes))
            copied_memories(opened.calls[0], child.copy_out, runtime.device, [])
        except (ChildEnded, KernelError) as error:
            raise CannotConfine(f"a confined process could not start: {error}") from None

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
        self,
        order: Callable[[list[messages.Arguments]], messages.Invoke],
        calls: list[Call],
        mode: Mode,
        earlier: list[torch.Tensor],
    ) -> Invoked:
        """Gives the child these calls' inputs, and then copies out all that it did with them."""
        arena, is_witnessed = self._arena, mode == "witnessed"
        laid_out = arena.lay_out(calls, hides=is_witnessed)

        def write(*, late: bool = True) -> None:
            for call, arguments in zip(calls, laid_out, strict=True):
                arena.write(call, arguments, late=late)

        write(late=False)
        done = self.order(order(laid_out), write if is_witnessed else None)
        if mode == "peak":
            return Invoked(done, [], [])
        nbytes = sum(memory.nbytes for each in done.calls for memory in each.memories)
        if len(done.calls) != len(calls) or nbytes > self._limits.memory_bytes:
            self.child.end(_NO_REPLY)
        for call, arguments in zip(calls, laid_out, strict=True):
            arena.read(call, arguments)
            if is_witnessed:
                # Otherwise a kernel that should copy its input could name the input's own memory as its output's.
                arena.wipe(arguments)
        try:
            memories = [copied_memories(each, self.child.copy_out, self.runtime.device, earlier) for each in done.calls]
            return Invoked(done, list(map(rebuilt_outputs, done.calls, calls, memories)), memories)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            self.child.end("described outputs that cannot exist")

    def _exchange(self, order: Order) -> messages.Reply:
        descriptor, self._arena.new_descriptor = self._arena.new_descriptor, None
        if descriptor is not None:
            self.child.shared_inodes = {*self.child.shared_inodes, os.fstat(descriptor).st_ino}
        rest_threads()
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
        """Stopping a process does not stop its work on a GPU, which would then spoil the others' times."""
        is_overdue = ran_s > self._patience_s and self.runtime.name == "cpu"
        if is_overdue and self._turns is not None and self._turns.is_in_the_way():
            self.was_paused = True
            self.child.pause(self._turns.make_way)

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
