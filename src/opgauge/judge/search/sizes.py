"""The sizes of a call, and which of them must stay equal."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opgauge.judge.search.draft import Aspect, Change, Draft, Slot
from opgauge.records.arguments import TensorSpec

# A smaller number is as likely to be an axis, a mode or a window's size as a tensor's size.
LARGEST_PLAIN_NUMBER = 5
# Parameters that hold a size whatever their value.
IS_A_SIZE = re.compile(r"(input|output|bias|split)_sizes?|sizes?|(normalized_)?shape|num_\w+|N|C|HxW|n|m|steps|bins")
_IS_NO_SIZE = re.compile(r"dim\w*|axis|stride|(output_)?padding|pad|dilation|other|value|_\w+")


class Place(NamedTuple):
    """Where a size stands: one dimension of a tensor, or a whole number among the arguments."""

    slot: Slot
    axis: int | None = None

    def __str__(self) -> str:
        return str(self.slot) if self.axis is None else f"{self.slot}.shape[{self.axis}]"

    def read(self, draft: Draft) -> int:
        return int(draft[self.slot] if self.axis is None else draft[self.slot].shape[self.axis])

    def write(self, draft: Draft, size: int) -> None:
        if self.axis is None:
            draft[self.slot] = size
        else:
            shape = draft[self.slot].shape
            draft.update_tensor(self.slot, shape=(*shape[: self.axis], size, *shape[self.axis + 1 :]))


@dataclass(frozen=True)
class Dimension:
    """Places that hold one size, as both factors of a matrix product hold K."""

    places: tuple[Place, ...]
    recorded: int
    # How the outputs' elements grow with it: 0 if it is reduced away, 1 for a batch, 2 for a distance matrix.
    growth: int = 1

    def __str__(self) -> str:
        return str(self.places[0])

    @property
    def is_square(self) -> bool:
        """Whether one tensor has it twice, as a matrix that is inverted does."""
        return len({place.slot for place in self.places}) < len(self.places)

    def read(self, draft: Draft) -> int:
        return self.places[0].read(draft)

    def write(self, draft: Draft, size: int) -> None:
        for place in self.places:
            place.write(draft, size)

    def change(self, size: int) -> Change:
        return Change(Aspect.SIZE, str(self), f"{self} is {size:,}", lambda draft: self.write(draft, size), size)


def equal_sizes(draft: Draft) -> list[Dimension]:
    """The call's sizes, with those that are equal together, the smallest first. Some are equal only by chance."""
    groups: dict[int, list[Place]] = {}
    for slot, spec in draft.drawn().items():
        for axis, size in enumerate(spec.shape):
            groups.setdefault(size, []).append(Place(slot, axis))
    for slot, number in _whole_numbers(draft):
        if IS_A_SIZE.fullmatch(slot.parameter) or (number > LARGEST_PLAIN_NUMBER and number in groups):
            groups.setdefault(number, []).append(Place(slot))
    return [Dimension(tuple(places), size) for size, places in sorted(groups.items()) if size]


def loose_numbers(draft: Draft, dimensions: list[Dimension]) -> list[Slot]:
    """Large numbers that are no size, but may have to fit in one, as the `k` of `topk` does."""
    tied = {place.slot for each in dimensions for place in each.places}
    return [slot for slot, number in _whole_numbers(draft) if number > LARGEST_PLAIN_NUMBER and slot not in tied]


def _whole_numbers(draft: Draft) -> Iterator[tuple[Slot, int]]:
    for slot, value in draft.values():
        is_integer = type(value) is int and "int" in draft.operator.types.get(slot.parameter, "")
        if is_integer and 0 < value < 2**31 and not _IS_NO_SIZE.fullmatch(slot.parameter):
            yield slot, value


def largest_tensor(draft: Draft) -> int:
    """In elements."""
    return max((value.numel for _, value in draft.values() if type(value) is TensorSpec), default=0)
