"""The confined child's side of the candidate. It carries out the worker's orders with an in-process candidate.

The kernel can change anything here, so no verdict or time may rest on this module alone.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from opgauge.definitions.operators import Defined
from opgauge.judge.candidate.confined import messages
from opgauge.judge.candidate.confined.arena import OutputRoom, block_in, bytes_of, gate_of, restore, tensor_on
from opgauge.judge.candidate.confined.messages import Done, Failed, Invoke, Reply, Stock
from opgauge.judge.candidate.confined.outputs import Description
from opgauge.judge.candidate.errors import describe, is_out_of_memory, is_unmet_need
from opgauge.judge.candidate.in_process import InProcessCandidate, InProcessKernel
from opgauge.judge.candidate.interface import KernelError, Sampler, StockWork
from opgauge.judge.candidate.patch_check import PatchCheck
from opgauge.judge.definitions import Definitions
from opgauge.judge.inputs.inputs import Call, real_arguments
from opgauge.ops import find_operator
from opgauge.ops.operator import Operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Phase
from opgauge.runtimes import open_runtime
from opgauge.runtimes.host_threads import wake_threads
from opgauge.runtimes.memory_cap import cap_memory
from opgauge.runtimes.shared_memory import mapped_block
from opgauge.sandbox.inside import Channel


def serve(channel: Channel) -> None:
    data, descriptors = channel.receive()
    order = messages.decode_order(data)
    assert isinstance(order, messages.Open)
    try:
        server = _Server(channel, order)
        server.take_room(order.room, descriptors)
        probe = Description(Call([], {}, [], []), [], torch.arange(4, device=server.runtime.device), server.room)
        server.runtime.synchronize()
    except (OpgaugeError, RuntimeError) as error:
        channel.send(messages.encode(Failed("raised", describe(error))))
        return
    channel.send(messages.encode(Done(calls=[probe.message])))
    while True:
        server.answer()


@dataclass
class _Bound:
    """A kernel that is bound to one operator."""

    operator: Operator
    kernel: InProcessKernel
    sampler: Sampler | None = None
    # The storages of its first call's outputs. They are kept, as the judge keeps them, until it is timed.
    first: list[torch.UntypedStorage] | None = None


@dataclass
class _Received:
    """One call's arguments in this process. `copies` pairs each input that is not used in place with its block."""

    call: Call
    slots: list[messages.Slot]
    copies: list[tuple[messages.Slot, torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def fetch(self, *, late: bool) -> None:
        for slot, own, shared in self.copies:
            if slot.is_late == late:
                own.copy_(shared)

    def described(
        self, returned: object, room: OutputRoom | None, earlier: list[torch.UntypedStorage] | None = None
    ) -> Description:
        for _, own, shared in self.copies:
            shared.copy_(own)
        return Description(self.call, self.slots, returned, room, earlier or ())


class _Server:
    """The state of a confined child: its device, its kernel, and the outputs that the worker has yet to copy."""

    def __init__(self, channel: Channel, opening: messages.Open) -> None:
        if opening.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = opening.gpu
        self.runtime = open_runtime(opening.device, opening.method)
        cap_memory(self.runtime, opening.memory_bytes)
        # A fork starts with its parent's random numbers.
        torch.seed()
        self._channel, self._scratch = channel, Path.cwd() / "kernel"
        self._definitions = Definitions(self.runtime, Path.cwd())
        self._defined: Defined | None = None
        self._candidate: InProcessCandidate | None = None
        self._patches: PatchCheck | None = None
        self._bound: dict[int, _Bound] = {}
        self._arena = torch.empty(0, dtype=torch.uint8)
        self.room: OutputRoom | None = None
        self._described: list[Description] = []

    def take_room(self, room: messages.Room, descriptors: Sequence[int]) -> None:
        for descriptor in descriptors:
            self._arena = mapped_block(descriptor, room.nbytes, self.runtime.device)
            os.close(descriptor)
        self.room = None if room.outputs_start is None else OutputRoom(self._arena, room.outputs_start)

    def answer(self) -> None:
        data, descriptors = self._channel.receive()
        order, reply = messages.decode_order(data), None
        try:
            if isinstance(order, Invoke):
                self.take_room(order.room, descriptors)
            reply = self._carry_out(order)
            self.runtime.synchronize()
        except Exception as error:
            reply = self._failed(error)
        if reply is not None:
            self._channel.send(messages.encode(reply))

    def _carry_out(self, order: messages.Order) -> Reply | None:
        if isinstance(order, messages.Define):
            self._defined = self._definitions.get(order.definition)
            return Done()
        if isinstance(order, messages.Load):
            if order.kernel is not None:
                self._candidate = InProcessCandidate(order.kernel, self.runtime, self._scratch, self._enter)
            assert self._candidate is not None
            self._patches = PatchCheck(order.op)
            self._candidate.state.cover(order.op)
            seconds = self._candidate.load(self._defined if order.is_defined else None)
            self._candidate.require(order.op)
            return Done(seconds=_bounded(seconds))
        if isinstance(order, messages.FindPatches):
            self.runtime.rest_timer()
            replaced = self._patches.undo_patches() if self._patches else None
            return Failed("patched", replaced[:1000]) if replaced else Done()
        assert isinstance(order, Invoke)
        return self._invoke(order)

    def _invoke(self, order: Invoke) -> Done | None:
        torch.set_num_threads(order.threads)
        for number in order.released:
            self._bound.pop(number, None)
        if order.binding is not None:
            self._bound[order.bound] = self._bind(order.binding)
        bound = self._bound[order.bound]
        calls = [self._received(bound.operator, each, is_sample=order.mode == "sample") for each in order.calls]
        if order.mode in ("watched", "unwatched"):
            self._described = []
            return self._checked(bound, calls[0], order)
        bound.sampler, bound.first = bound.sampler or bound.kernel.sampler(), []
        if order.mode == "peak":
            return Done(peak_bytes=bound.sampler.peak_bytes(calls[0].call))
        if order.mode == "witnessed":
            self._witnessed(bound, calls, order.gate)
            return None
        reading = bound.sampler.sample(lambda: self._sampled(calls[0]))
        self._described = [calls[0].described(reading.outputs(), self.room)]
        return Done(
            calls=[self._described[0].message],
            seconds=_bounded(reading.seconds),
            host_s=reading.host_s,
            counts=reading.counts,
            caveat=bound.sampler.caveat,
        )

    def _checked(self, bound: _Bound, received: _Received, order: Invoke) -> Done:
        if order.mode == "unwatched":
            self._described = [received.described(bound.kernel.call_unwatched(received.call), self.room)]
            return Done(calls=[self._described[0].message])
        seen = bound.kernel.call(received.call, order.poison)
        self._described = [received.described(seen.returned, self.room, bound.first)]
        if bound.first is None:
            bound.first = self._described[0].storages
        return Done(
            calls=[self._described[0].message],
            seconds=_bounded(seen.seconds),
            delegated_to=seen.delegated_to,
            stock=_stock(seen.stock_work),
            late_work=seen.late_work,
            left_running=seen.left_running,
            overran=seen.overran,
        )

    def _witnessed(self, bound: _Bound, calls: list[_Received], gate: int | None) -> None:
        """All that can be done without the inputs is done first, since the worker's clock runs until the reply.

        On a GPU that includes launching the calls, unless they wait for the device.
        """
        assert self._candidate is not None and bound.sampler is not None
        gate = None if bound.sampler.caveat else gate
        self._release_outputs()
        with self._candidate.running():
            works = [bound.kernel.stage(each.call) for each in calls]
            wake_threads(self.runtime)
            if gate is not None:
                self.runtime.synchronize()
                self.runtime.hold_until(gate_of(self._arena), gate)
            else:
                self._ask(messages.Staged())
            for each in calls:
                each.fetch(late=True)
            returned = [work() for work in works]
            self._described = [each.described(own, self.room) for each, own in zip(calls, returned, strict=True)]
            reply = messages.encode(Done(calls=[each.message for each in self._described]))
            if gate is not None:
                self._ask(messages.Staged())
            self.runtime.synchronize()
            self._channel.send(reply)

    def _sampled(self, received: _Received) -> Call:
        self._release_outputs()
        received.fetch(late=False)
        wake_threads(self.runtime)
        return received.call

    def _release_outputs(self) -> None:
        """Poisons the last outputs and frees them, or the next call could find a right answer in its new memory."""
        while self._described:
            for storage in self._described.pop().storages:
                bytes_of(storage).fill_(0xFF)

    def _bind(self, binding: messages.Binding) -> _Bound:
        assert self._candidate is not None
        if binding.case is None:
            assert binding.args is not None
            operator = find_operator(binding.op, parse_arguments(binding.args), self.runtime.name)
        else:
            assert self._defined is not None
            case = self._defined.case(binding.case)
            operator = case.recorded if binding.args is None else case.derived(parse_arguments(binding.args))
        return _Bound(operator, self._candidate.bind(operator))

    def _received(self, operator: Operator, arguments: messages.Arguments, *, is_sample: bool) -> _Received:
        device, tensors, storages, copies = self.runtime.device, [], [], []
        for slot in arguments.slots:
            block = block_in(self._arena, slot)
            # An input without guards may be resized, which a part of the arena cannot be. On a CPU a sample's is
            # copied just before the call, as it is for an unconfined kernel, so that it is as warm in the cache.
            if not slot.guard_bytes or (is_sample and device.type == "cpu"):
                copies.append((slot, torch.empty(len(block), dtype=torch.uint8, device=device), block))
                block = copies[-1][1]
            start, storage = int(block.storage_offset()) + slot.guard_bytes, block.untyped_storage()
            storage = storage[start : start + slot.nbytes] if slot.guard_bytes else storage
            tensors.append(tensor_on(storage, slot.view))
            storages.append(torch.empty(0, dtype=tensors[-1].dtype, device=device).set_(storage))
        state = arguments.generator_state
        generator = restore(torch.Generator(device), state) if state else None
        real = real_arguments(operator.arguments, tensors, device, generator)
        received = _Received(Call(real.positional, real.keyword, tensors, storages), arguments.slots, copies)
        if not is_sample:
            received.fetch(late=False)
        return received

    def _enter(self, phase: Phase) -> None:
        self._ask(messages.Entering(phase is Phase.TUNING))

    def _ask(self, reply: Reply) -> None:
        self._channel.send(messages.encode(reply))
        self._channel.receive()

    def _failed(self, error: Exception) -> Failed:
        message = describe(error)
        if not self.runtime.is_usable():
            return Failed("device fault", message)
        if isinstance(error, KernelError):
            return Failed(error.kind, message, _stock(error.stock_work))
        return Failed(
            "unmet need" if is_unmet_need(error) else "out of memory" if is_out_of_memory(error) else "raised", message
        )


def _stock(work: StockWork | None) -> Stock | None:
    return None if work is None else Stock(min(work.share, 1.0), work.operators[:1000], work.is_fallback)


def _bounded(seconds: float) -> float:
    """A kernel that has patched the clock should hear of that, and not of a reply that makes no sense."""
    return min(max(seconds, 0.0), messages.MOST_SECONDS)
