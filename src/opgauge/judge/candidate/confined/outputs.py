"""How a call's outputs leave the child: it says where they lie, and the worker copies them out while it is stopped.

A copy by the child would take as long as many kernels do, and the worker's clock could not tell the two apart. But the
worker cannot reach the child's memory on a GPU, so there the child does copy them, to the arena.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opgauge.judge.candidate.confined.arena import (
    DTYPES,
    Arena,
    OutputRoom,
    bytes_of,
    generator_of,
    generator_state,
    restore,
    tensor_on,
    view_of,
)
from opgauge.judge.candidate.confined.messages import (
    Dense,
    Memory,
    Opaque,
    Output,
    Returned,
    Shapeless,
    Slot,
    Sparse,
    View,
)
from opgauge.judge.checks import Wrong
from opgauge.judge.inputs.inputs import Call
from opgauge.judge.inputs.layout import PLAIN_TYPES

_SPARSE: dict[torch.layout, Any] = {
    torch.sparse_coo: "sparse_coo",
    torch.sparse_csr: "sparse_csr",
    torch.sparse_csc: "sparse_csc",
}


class Description:
    """The child's description of one call. It keeps the memory that it names alive.

    `earlier` are the storages of the first call's outputs, which a later call must not give again.
    """

    def __init__(
        self,
        call: Call,
        slots: Sequence[Slot],
        returned: object,
        room: OutputRoom | None,
        earlier: Sequence[torch.UntypedStorage] = (),
    ) -> None:
        self._room = room
        self.storages: list[torch.UntypedStorage] = []
        self._on_host: list[torch.UntypedStorage] = []
        self._memories: list[Memory] = []
        self._earlier = {each.data_ptr(): number for number, each in enumerate(earlier)}
        self._ranges = [(each.data_ptr(), slot.nbytes) for each, slot in zip(call.storages, slots, strict=True)]
        values = tree_leaves(returned) if isinstance(returned, tuple | list) else [returned]
        outputs = [self._output(each) for each in values]
        moved = {
            at: self._dense(tensor)
            for at, (tensor, slot) in enumerate(zip(call.tensors, slots, strict=True))
            if view_of(tensor) != slot.view or tensor.untyped_storage().data_ptr() != self._ranges[at][0]
        }
        self.message = Returned(outputs, self._memories, moved, generator_state(call))

    def _output(self, value: Any) -> Output:
        if value is None or type(value) in (bool, int, float):
            return value  # type: ignore[no-any-return]
        if type(value) not in PLAIN_TYPES:
            return Opaque("".join(filter(str.isidentifier, type(value).__name__))[:100] or "value")
        if value.layout in _SPARSE:
            parts = value.to_sparse_coo().coalesce()
            return Sparse(
                _SPARSE[value.layout], tuple(value.shape), *map(self._dense, (parts.indices(), parts.values()))
            )
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            return Opaque("tensor of an unusual layout")
        return Shapeless(view_of(value)) if value.is_meta else self._dense(value)

    def _dense(self, tensor: torch.Tensor) -> Dense:
        storage = tensor.untyped_storage()
        address, nbytes = storage.data_ptr(), storage.nbytes()
        owners = (at for at, (start, size) in enumerate(self._ranges) if start <= address <= start + size - nbytes)
        if (memory := next(owners, None) if nbytes else None) is None:
            memory = len(self._ranges)
            self._ranges.append((address, nbytes))
            self.storages.append(storage)
            self._memories.append(self._memory(storage))
        start = address - self._ranges[memory][0]
        return Dense(view_of(tensor), memory, start, nbytes, tensor.is_conj(), tensor.is_neg())

    def _memory(self, storage: torch.UntypedStorage) -> Memory:
        nbytes, earlier = storage.nbytes(), self._earlier.get(storage.data_ptr())
        if self._room is not None and (start := self._room.put(storage)) is not None:
            return Memory(start, nbytes, "arena", earlier)
        if storage.device.type == "cpu":
            return Memory(storage.data_ptr(), nbytes, "host", earlier)
        self._on_host.append(on_host := bytes_of(storage).cpu().untyped_storage())
        return Memory(on_host.data_ptr(), nbytes, "host, from the device", earlier)


def copied_from_host(returned: Returned, copy_out: Callable[[int, int, int], None]) -> dict[int, torch.Tensor]:
    """The worker's own copy of each block that is in the child's host memory, by the block's number."""
    copies = {}
    for number, memory in enumerate(returned.memories):
        if memory.place != "arena":
            copies[number] = torch.empty(memory.nbytes, dtype=torch.uint8)
            copy_out(memory.address, memory.nbytes, copies[number].data_ptr())
    return copies


def copied_memories(
    returned: Returned, arena: Arena, from_host: dict[int, torch.Tensor], earlier: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The worker's own copy of each block. One that the first call gave too overwrites that call's, as it did there."""
    copies = []
    for number, memory in enumerate(returned.memories):
        if memory.place == "arena":
            copy = arena.outputs(memory.address, memory.nbytes)
        else:
            copy = from_host.pop(number).to("cpu" if memory.place == "host" else arena.device)
        if memory.earlier is not None and memory.nbytes and len(earlier[memory.earlier]) == memory.nbytes:
            copy = earlier[memory.earlier].copy_(copy)
        copies.append(copy)
    return copies


def rebuilt_outputs(returned: Returned, call: Call, memories: list[torch.Tensor]) -> list[object]:
    """The outputs as the kernel gave them. It also changes `call` as the kernel changed the child's copy of it.

    A description that is not true raises a LookupError, a RuntimeError, a TypeError or a ValueError.
    """
    storages = [each.untyped_storage() for each in (*call.storages, *memories)]

    def dense(described: Dense) -> torch.Tensor:
        storage = storages[described.memory]
        if (described.start, described.nbytes) != (0, storage.nbytes()):
            storage = storage[described.start : described.start + described.nbytes]
        if _reach(described.view) > storage.nbytes():
            raise Wrong("outputs", "a tensor that it gave reaches past the end of its storage")
        tensor = tensor_on(storage, described.view)
        tensor = tensor.conj() if described.is_conjugate else tensor
        return torch._neg_view(tensor) if described.is_negated else tensor

    def output(described: Output) -> object:
        match described:
            case Dense():
                return dense(described)
            case Sparse():
                parts = dense(described.indices), dense(described.values)
                sparse = torch.sparse_coo_tensor(*parts, described.shape, check_invariants=True).coalesce()
                return sparse.to_sparse(layout=getattr(torch, described.layout))
            case Shapeless():
                return torch.empty(described.view.shape, dtype=DTYPES[described.view.dtype], device="meta")
            case Opaque():
                return type(described.name, (), {})()
        return described

    for position, described in returned.moved.items():
        call.tensors[position].data = dense(described)
    if (generator := generator_of(call)) is not None:
        restore(generator, returned.generator_state or b"\0")
    return [output(each) for each in returned.outputs]


def _reach(view: View) -> int:
    """How many bytes of its storage a tensor needs. Python's integers cannot overflow, as PyTorch's could."""
    last = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    return 0 if 0 in view.shape else (last + 1) * int(DTYPES[view.dtype].itemsize)
