"""The arena is the memory that a worker shares with its confined child. It holds inputs and nothing else."""

import fcntl
import mmap
import os

import torch

from opgauge.definitions.calling import UPSTREAM_GRADIENT
from opgauge.judge.candidate.confined.messages import Arguments, Slot, View
from opgauge.judge.inputs.guards import GUARD_BYTES
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.dispatch import tensors_in

LEAST_BYTES = 2**23
DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Arena:
    """The worker's side of the arena. `new_descriptor` is set when it has been replaced and the child must map it."""

    def __init__(self) -> None:
        self.new_descriptor: int | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def lay_out(self, calls: list[Call], *, hides: bool) -> list[Arguments]:
        """Gives each input a place, which is the same for every call of that form.

        With `hides`, inputs are late unless staging needs them, as a backward pass's does to run the forward one.
        """
        laid_out, end = [], 0
        for call in calls:
            slots, guard_bytes = [], GUARD_BYTES if call.guards else 0
            upstream = [id(each) for each in tensors_in(call.keyword.get(UPSTREAM_GRADIENT))]
            for tensor, storage in zip(call.tensors, call.storages, strict=True):
                is_late = hides and (not upstream or id(tensor) in upstream)
                slots.append(Slot(end, storage.nbytes, guard_bytes, view_of(tensor), is_late))
                end += -(-storage.nbytes // GUARD_BYTES) * GUARD_BYTES + 2 * guard_bytes
            laid_out.append(Arguments(slots, generator_state(call)))
        # One that is far too large would count against the child's memory for ever.
        if not max(end, 1) <= len(self._bytes) <= max(8 * end, 8 * LEAST_BYTES):
            self._replace(max(end, LEAST_BYTES))
        return laid_out

    def write(self, call: Call, arguments: Arguments, *, late: bool) -> None:
        for slot, block in zip(arguments.slots, _blocks(call), strict=True):
            if slot.is_late == late:
                block_in(self._bytes, slot).copy_(block)

    def read(self, call: Call, arguments: Arguments) -> None:
        """Copies the inputs and their guards back, as the kernel left them."""
        for slot, block in zip(arguments.slots, _blocks(call), strict=True):
            block.copy_(block_in(self._bytes, slot))

    def wipe(self, arguments: Arguments) -> None:
        for slot in arguments.slots:
            block_in(self._bytes, slot).fill_(0xFF)

    def _replace(self, nbytes: int) -> None:
        descriptor = os.memfd_create("opgauge-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, nbytes)
        # If the child could shrink it, the worker's next access would be a bus error.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        self._bytes, self.new_descriptor = mapped(descriptor), descriptor


def mapped(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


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
