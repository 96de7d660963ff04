"""The arena is the memory that a worker shares with its confined child. It holds only what crosses."""

import torch
from msgspec import structs

from opgauge.definitions.calling import UPSTREAM_GRADIENT
from opgauge.judge.candidate.confined.messages import Arguments, Room, Slot, View
from opgauge.judge.inputs.guards import GUARD_BYTES
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.dispatch import tensors_in
from opgauge.runtimes.shared_memory import new_block

LEAST_BYTES = 2**23
DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Arena:
    """The worker's side of the arena. `new_descriptor` is set when it has been replaced and the child must map it.

    It starts with the gate's word. Then come the early inputs, the late inputs, and on a GPU the room for outputs.
    """

    def __init__(self, device: torch.device, *, holds_outputs: bool) -> None:
        self.new_descriptor: int | None = None
        self.device, self._holds_outputs = device, holds_outputs
        self._bytes = torch.empty(0, dtype=torch.uint8)
        # What `read` and `outputs` see: the arena itself, or a copy that the child cannot change.
        self._seen = self._bytes
        self._late = slice(GUARD_BYTES, GUARD_BYTES)
        self._replace(LEAST_BYTES)

    @property
    def room(self) -> Room:
        return Room(len(self._bytes), self._late.stop if self._holds_outputs else None)

    def lay_out(self, calls: list[Call], output_bytes: int, *, hides: bool) -> list[Arguments]:
        """Gives each input a place, which is the same for every call of that form. Each call may give `output_bytes`.

        With `hides`, inputs are late unless staging needs them, as a backward pass's does to run the forward one.
        """
        slots = [_slots(call, hides=hides) for call in calls]
        end = GUARD_BYTES
        for late in (False, True):
            start = end
            for own in slots:
                for at, slot in enumerate(own):
                    if slot.is_late == late:
                        own[at] = structs.replace(slot, start=end)
                        end += aligned(slot.nbytes) + 2 * slot.guard_bytes
        self._late = slice(start, end)
        end += len(calls) * output_bytes * self._holds_outputs
        # One that is far too large would count against the child's memory for ever.
        if not end <= len(self._bytes) <= max(8 * end, 8 * LEAST_BYTES):
            self._replace(max(end, LEAST_BYTES))
        self._seen = self._bytes
        return [Arguments(own, generator_state(call)) for own, call in zip(slots, calls, strict=True)]

    def write(self, calls: list[Call], laid_out: list[Arguments], *, late: bool) -> None:
        _write(self._bytes, calls, laid_out, late=late)

    def late_bytes(self, calls: list[Call], laid_out: list[Arguments]) -> torch.Tensor:
        """The late inputs as they will lie, in this process's own memory. `reveal` then takes just one copy."""
        _write(private := self._bytes.new_zeros(self._late.stop), calls, laid_out, late=True)
        return private[self._late]

    def reveal(self, late_bytes: torch.Tensor, gate: int) -> None:
        self._bytes[self._late].copy_(late_bytes)
        gate_of(self._bytes).fill_(gate)

    def freeze(self, end: int) -> None:
        """Copies it up to here, and its inputs at least. What a GPU writes to it later will not be seen."""
        self._seen = self._bytes[: max(end, self._late.stop)].clone()

    def read(self, call: Call, arguments: Arguments) -> None:
        """Copies the inputs and their guards back, as the kernel left them."""
        for slot, block in zip(arguments.slots, _blocks(call), strict=True):
            block.copy_(block_in(self._seen, slot))

    def outputs(self, start: int, nbytes: int) -> torch.Tensor:
        """A copy of a block that the child has named."""
        if not (self._holds_outputs and self._late.stop <= start <= len(self._seen) - nbytes):
            raise ValueError("the block is not in the room for outputs")
        return self._seen[start : start + nbytes].clone()

    def wipe(self) -> None:
        self._bytes[GUARD_BYTES : self._late.stop].fill_(0xFF)

    def _replace(self, nbytes: int) -> None:
        self._bytes = self._seen = torch.empty(0, dtype=torch.uint8)
        self._bytes, self.new_descriptor = new_block(nbytes, self.device)
        self._seen = self._bytes


class OutputRoom:
    """The child's side of the room for outputs."""

    def __init__(self, arena: torch.Tensor, start: int) -> None:
        self._arena, self._next = arena, start

    def put(self, storage: torch.UntypedStorage) -> int | None:
        """Copies a storage in, and gives its place. None if it is on another device, or does not fit."""
        start, nbytes = self._next, storage.nbytes()
        if storage.device != self._arena.device or start + nbytes > len(self._arena):
            return None
        self._arena[start : start + nbytes].copy_(bytes_of(storage))
        self._next += aligned(nbytes)
        return start


def aligned(nbytes: int) -> int:
    return -(-nbytes // GUARD_BYTES) * GUARD_BYTES


def gate_of(arena: torch.Tensor) -> torch.Tensor:
    return arena[:4].view(torch.int32)


def block_in(arena: torch.Tensor, slot: Slot) -> torch.Tensor:
    return arena[slot.start : slot.start + slot.nbytes + 2 * slot.guard_bytes]


def view_of(tensor: torch.Tensor) -> View:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def tensor_on(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    flat = torch.empty(0, dtype=DTYPES[view.dtype], device=storage.device).set_(storage)
    return flat.as_strided(view.shape, view.strides, view.offset)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def generator_of(call: Call) -> torch.Generator | None:
    return next((each for each in (*call.positional, *call.keyword.values()) if type(each) is torch.Generator), None)


def generator_state(call: Call) -> bytes | None:
    return None if (generator := generator_of(call)) is None else generator.get_state().numpy().tobytes()


def restore(generator: torch.Generator, state: bytes) -> torch.Generator:
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _blocks(call: Call) -> list[torch.Tensor]:
    return [each.whole for each in call.guards] or [each.view(torch.uint8) for each in call.storages]


def _slots(call: Call, *, hides: bool) -> list[Slot]:
    upstream = [id(each) for each in tensors_in(call.keyword.get(UPSTREAM_GRADIENT))]
    guard_bytes = GUARD_BYTES if call.guards else 0
    return [
        Slot(0, storage.nbytes, guard_bytes, view_of(tensor), hides and (not upstream or id(tensor) in upstream))
        for tensor, storage in zip(call.tensors, call.storages, strict=True)
    ]


def _write(target: torch.Tensor, calls: list[Call], laid_out: list[Arguments], *, late: bool) -> None:
    for call, arguments in zip(calls, laid_out, strict=True):
        for slot, block in zip(arguments.slots, _blocks(call), strict=True):
            if slot.is_late == late:
                block_in(target, slot).copy_(block)
