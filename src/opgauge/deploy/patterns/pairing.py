"""Pairs the steps of a pattern with those of a graph, and then tells whether the two compute the same.

Pairing looks only at the operators and at how they feed each other. That is enough to say which of the graph's tensors
and numbers would be the reference's arguments. The reference is then traced on exactly those, and `is_exact` compares
everything else: dtypes, shapes, constants and moves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opgauge.deploy.patterns.dataflow import Step, Value

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


@dataclass(frozen=True)
class Pairing:
    """Each step of a pattern so far with its counterpart, and each of the pattern's operands with its own."""

    steps: Mapping[Step, Step] = field(default_factory=dict)
    edges: tuple[tuple[Value, Value], ...] = ()

    def uses_of(self, given: Value) -> list[Value]:
        """The graph's values in the places where the pattern uses this input."""
        return [found for wanted, found in self.edges if wanted.root is given]


def pairings(wanted: Value, found: Value, pairing: Pairing) -> Iterator[Pairing]:
    """Each way to extend the pairing so that these two values are counterparts."""
    own, other = wanted.root, found.root
    extended = replace(pairing, edges=(*pairing.edges, (wanted, found)))
    if own.step is None:
        if all(each.root is other for each in pairing.uses_of(own)):
            yield extended
    elif other.step is None or (own.step.name, own.index) != (other.step.name, other.index):
        return
    elif own.step in pairing.steps:
        if pairing.steps[own.step] is other.step:
            yield extended
    elif other.step not in pairing.steps.values():
        extended = replace(extended, steps={**pairing.steps, own.step: other.step})
        operands, others = _operands(own.step), _operands(other.step)
        if len(operands) == len(others):
            yield from all_paired(operands, others, extended)
            if len(others) == 2 and own.step.name in _COMMUTATIVE and other.step.arguments.get("alpha", 1) == 1:
                yield from all_paired(operands, others[::-1], extended)


def all_paired(wanted: Sequence[Value], found: Sequence[Value], pairing: Pairing) -> Iterator[Pairing]:
    if not wanted:
        yield pairing
        return
    for each in pairings(wanted[0], found[0], pairing):
        yield from all_paired(wanted[1:], found[1:], each)


def _operands(step: Step) -> list[Value]:
    return [each for each in tree_leaves(step.arguments) if isinstance(each, Value)]


def is_exact(pairing: Pairing, inputs: Mapping[Value, tuple[Value, Sequence[Value]]], *, trains: bool) -> bool:
    """`inputs` says what each of the pattern's inputs stands for: a root in the graph, and some moves of it."""
    if any(_constants(own) != _constants(other) for own, other in pairing.steps.items()):
        return False
    for wanted, found in pairing.edges:
        # A `detach` or a `no_grad` on one side shows here.
        if _described(wanted) != _described(found) or (
            trains and wanted.tensor.requires_grad != found.tensor.requires_grad
        ):
            return False
        if wanted.root.step is not None:
            own = _effect(wanted.root, wanted.moves)
        elif wanted.root in inputs and inputs[wanted.root][0] is found.root:
            own = _effect(found.root, [*inputs[wanted.root][1], *wanted.moves])
        else:
            return False
        if own is None or own != _effect(found.root, found.moves):
            return False
    return True


def _described(value: Value) -> object:
    return value.tensor.shape, value.tensor.dtype, value.tensor.device


def _constants(step: Step) -> dict[str, object]:
    """Its arguments other than tensors. A dimension counts from the front."""
    operands = _operands(step)
    rank = max(operands[0].tensor.dim(), 1) if operands else 0

    def plain(name: str, leaf: Any) -> object:
        if isinstance(leaf, Value):
            return Value
        return leaf % rank if name == "dim" and rank and type(leaf) is int and step.name != "stack" else leaf

    return {name: [plain(name, leaf) for leaf in tree_leaves(value)] for name, value in step.arguments.items()}


def _effect(root: Value, moves: Sequence[Value]) -> object | None:
    """Which elements of the root these moves pick, in what order, and the dtypes that they pass through."""
    tensor = torch.empty_strided(root.tensor.shape, root.tensor.stride(), device=root.tensor.device)
    try:
        for each in moves:
            tensor = tensor if each.is_cast else each.repeat_move(tensor)
    except (RuntimeError, IndexError):
        return None
    steps = [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return steps, tensor.storage_offset(), [each.tensor.dtype for each in moves if each.is_cast]
