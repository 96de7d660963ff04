"""This module keeps a copy of what a timed call produced, so that the call's own memory can be used again."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from opgauge.judge.inputs.layout import extent_of, flat_memory, overlap
from opgauge.judge.reference.reference import Effects


@dataclass(frozen=True)
class Answer:
    """An answer is what one call produced. `written` holds, by position, the memory of the inputs that it may change.

    Later calls overwrite the arguments in `effects`, since every timed call gets them at the same addresses.
    """

    effects: Effects
    written: dict[int, torch.Tensor]

    def restored(self) -> Effects:
        """The effects as the call left them."""
        for position, storage in self.written.items():
            self.effects.call.storages[position].copy_(storage)
        return self.effects


class Shelf:
    """A shelf is the memory in which one side, the kernel or the baseline, keeps its latest answer.

    It is allocated once, so it neither grows with the number of calls nor moves the addresses that they get.
    `outputs` and `written` are the positions of the outputs and the inputs to keep.
    """

    def __init__(self, outputs: Collection[int], written: Collection[int]) -> None:
        self._outputs, self._written = outputs, written
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._held: list[torch.Tensor] = []

    @torch.inference_mode()
    def take(self, effects: Effects) -> Answer:
        """Copies the answer, and keeps hold of the outputs' own memory until `release`."""
        call, outputs = effects.call, list(effects.outputs)
        for position in own_outputs(effects, self._outputs):
            self._held.append(outputs[position])
            outputs[position] = self._copy(("output", position), outputs[position])
        written = {position: self._copy(("input", position), call.storages[position]) for position in self._written}
        return Answer(Effects(call, outputs), written)

    def release(self) -> None:
        """Poisons the outputs and frees them, or the next call could find a right answer in its new memory.

        Coming just before a call, this also gives every call the same memory, equally warm in the cache.
        """
        while self._held:
            with torch.inference_mode():
                poison(self._held.pop())

    def _copy(self, key: tuple[str, int], tensor: torch.Tensor) -> torch.Tensor:
        """With the same strides, even if they leave gaps or overlap."""
        memory, buffer = flat_memory(tensor), self._buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (memory.shape, tensor.dtype):
            buffer = self._buffers[key] = tensor.new_empty(memory.shape)
        return buffer.copy_(memory).as_strided(tensor.shape, tensor.stride())


def own_outputs(effects: Effects, positions: Iterable[int]) -> list[int]:
    """Those of the positions whose outputs have memory of their own, and are no views of an input."""
    inputs = [extent_of(each) for each in effects.call.storages]
    extents = ((position, extent_of(effects.outputs[position])) for position in positions)
    return [position for position, own in extents if own and not any(overlap(own, each) for each in inputs)]


def poison(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(math.nan)
    elif tensor.dtype is torch.bool:
        tensor.view(torch.uint8).fill_(0xFF)
    else:
        tensor.fill_(torch.iinfo(tensor.dtype).max // 3)
