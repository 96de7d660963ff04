"""A call whose arguments are being changed, and the changes themselves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from msgspec import structs

from opgauge.ops.operator import Operator
from opgauge.ops.rule import Named
from opgauge.records.arguments import Arguments, TensorSpec, contiguous_strides


class Slot(NamedTuple):
    """Where one value stands in a call: a parameter, or an item of a parameter's list."""

    parameter: str
    item: int | None = None

    def __str__(self) -> str:
        return self.parameter if self.item is None else f"{self.parameter}[{self.item}]"


class Draft:
    """A call's arguments by name. A default is there only once it is changed, so a kernel is called as ATen is."""

    def __init__(self, operator: Operator, given: dict[str, Any], by_keyword: frozenset[str]) -> None:
        self.operator, self.given, self._by_keyword = operator, given, by_keyword

    @classmethod
    def of(cls, operator: Operator, arguments: Arguments) -> Self:
        given = dict(zip(operator.parameters, arguments.positional, strict=False)) | arguments.keyword
        return cls(operator, given, operator.keyword_only | frozenset(arguments.keyword))

    def copy(self) -> "Draft":
        return Draft(self.operator, dict(self.given), self._by_keyword)

    def __getitem__(self, slot: Slot) -> Any:
        """None where there is no such item."""
        value = self.given.get(slot.parameter, self.operator.defaults.get(slot.parameter))
        if slot.item is None:
            return value
        return value[slot.item] if isinstance(value, list) and slot.item < len(value) else None

    def __setitem__(self, slot: Slot, value: Any) -> None:
        if slot.item is not None:
            items = list(self[Slot(slot.parameter)])
            items[slot.item], value = value, items
        self.given[slot.parameter] = value

    def values(self) -> Iterator[tuple[Slot, Any]]:
        """Every given value that is not a list."""
        for name, value in self.given.items():
            if isinstance(value, list):
                yield from ((Slot(name, at), item) for at, item in enumerate(value))
            else:
                yield Slot(name), value

    def tensors(self) -> dict[Slot, TensorSpec]:
        return {slot: value for slot, value in self.values() if type(value) is TensorSpec}

    def drawn(self) -> dict[Slot, TensorSpec]:
        """The tensors whose values the case leaves open."""
        return {slot: spec for slot, spec in self.tensors().items() if spec.values is None}

    @property
    def rank(self) -> int:
        """The most dimensions that any of its tensors has."""
        return max((len(spec.shape) for spec in self.tensors().values()), default=0)

    def update_tensor(self, slot: Slot, **fields: Any) -> None:
        """Does nothing if another change has taken that tensor away."""
        if type(spec := self[slot]) is TensorSpec and spec.values is None:
            self[slot] = structs.replace(spec, **fields)

    def named(self) -> Named:
        return SimpleNamespace(**{**self.operator.defaults, **self.given})

    def arguments(self) -> Arguments:
        names = self.operator.parameters
        names = names[: next((at for at, name in enumerate(names) if name in self._by_keyword), None)]
        names = names[: max((at + 1 for at, name in enumerate(names) if name in self.given), default=0)]
        keyword = {name: value for name, value in self.given.items() if name not in names}
        return Arguments([self[Slot(name)] for name in names], keyword)


def strides_in_order(shape: tuple[int, ...], order: list[int]) -> tuple[int, ...]:
    """The strides of a dense tensor whose dimensions lie in memory in this order, outermost first."""
    steps = dict(zip(order, contiguous_strides(tuple(shape[dim] for dim in order)), strict=True))
    return tuple(steps[dim] for dim in range(len(shape)))


class Aspect(IntEnum):
    """What a change is about. Changes are applied in this order, since a later one may depend on an earlier."""

    SIZE = auto()
    RANK = auto()
    ARGUMENT = auto()
    SHAPE = auto()
    DTYPE = auto()
    LAYOUT = auto()
    VALUES = auto()


@dataclass(frozen=True)
class Change:
    """One difference between a generated call and its base."""

    aspect: Aspect
    # What it changes: a parameter, a tensor or a size. A call has one change of an aspect for each subject.
    subject: str
    # A clause that is true of a call with this change, such as "alpha is 2".
    text: str
    apply: Callable[[Draft], object] = field(compare=False)
    # What it sets, such as a size, an argument, a layout or a fill. This is what tells changes apart.
    value: Any = field(default=None, compare=False)

    @property
    def topic(self) -> str:
        """What a failure that needs this change is put down to."""
        return self.subject if self.aspect is Aspect.ARGUMENT else self.aspect.name.lower()


# Changes that are made together, such as one layout for every tensor.
Option = tuple[Change, ...]
