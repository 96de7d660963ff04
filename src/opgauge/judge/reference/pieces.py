"""This module cuts a case that is too large for the oracle into pieces, which are then judged one at a time.

That works where each slice of the results depends only on the same slice of the inputs, as with a batch of images. No
rule says where that is so. The oracle is asked whether two slices give together what they give apart, and the
baseline's answer on the whole case must then match its answers on the pieces.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from opgauge.judge.accuracy.compare import Target
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.inputs.layout import owner_of, view_like
from opgauge.judge.reference.reference import Effects, Reference, far_elements, make_reference
from opgauge.ops.operator import Operator
from opgauge.records.errors import Unjudgeable

# Judging a piece takes up to about 20 times its bytes, so with this many it needs less than half of the whole case's.
PIECES = 48
FEWEST_PIECES = 16
# Sums in float64 differ by less than this when their order changes.
SAME_IN_FLOAT64 = 1e-9
# A baseline that crashes on the whole case is given a part whose tensors have at most this many elements.
PART_ELEMENTS = 2**30


@dataclass(frozen=True)
class Piece:
    """One part of a case, which starts at `start` along the inputs' `dim` and along each output's dimension in `dims`.

    It is `length` long, or else is the whole case.
    """

    inputs: Inputs
    dims: dict[int, int]
    dim: int = 0
    start: int = 0
    length: int | None = None

    def part_of(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor if self.length is None else tensor.narrow(dim, self.start, self.length)

    def effects(self, whole: Effects, reference: Reference) -> Effects:
        """What the call would have left behind if it had been given this piece alone."""
        call, outputs = self.inputs.copy(), list(reference.baseline.outputs)
        for position in reference.written:
            call.tensors[position].copy_(self.part_of(whole.call.tensors[position], self.dim))
        for position, dim in self.dims.items():
            part, at = (
                self.part_of(whole.outputs[position], dim),
                owner_of(outputs[position], reference.baseline.call.storages),
            )
            if at is not None and reference.operator.defines_aliasing:
                # The check of the whole call has shown that its output is the same view of the same input.
                outputs[position] = view_like(call.storages[at], outputs[position])
            else:
                outputs[position] = torch.empty_like(outputs[position], dtype=part.dtype).copy_(part)
        return Effects(call, outputs)


class Cutter(Protocol):
    """A way to make pieces of any inputs of one case."""

    def pieces(self, inputs: Inputs) -> Iterator[Piece]: ...


@dataclass(frozen=True)
class Split:
    """A way to cut a case: the inputs at `positions` along `dim`, and each output along its dimension in `dims`."""

    positions: frozenset[int]
    dim: int
    size: int
    dims: dict[int, int]

    def pieces(self, inputs: Inputs) -> Iterator[Piece]:
        step = max(self.size // PIECES, 1)
        for start in range(0, self.size, step):
            yield self.piece(inputs, start, min(step, self.size - start))

    def piece(self, inputs: Inputs, start: int, length: int) -> Piece:
        return Piece(inputs.narrowed(self.positions, self.dim, start, length), self.dims, self.dim, start, length)


@dataclass(frozen=True, kw_only=True)
class SplitReference(Reference):
    """The reference of a case that is judged in pieces. It has no targets, and its results have no memory."""

    split: Cutter
    changed: dict[int, int]

    def changed_elements(self, position: int) -> int:
        return self.changed[position]

    def pieces(self) -> Iterator[tuple[Piece, Reference]]:
        for piece in self.split.pieces(self.inputs):
            yield piece, make_reference(piece.inputs.operator, piece.inputs)


def split_reference(operator: Operator, inputs: Inputs, *, runs_whole: bool) -> SplitReference | None:
    """None if the case cannot be cut. `runs_whole` says whether the baseline may be given all of it."""
    for candidate in _candidates(operator, inputs):
        with suppress(Unjudgeable):
            split, changing = _confirmed(candidate, inputs)
            baseline = (_whole_baseline if runs_whole else _extended_baseline)(operator, inputs, split, changing)
            defined = {position: baseline.outputs[position] for position in split.dims}
            observed = Reference(operator, inputs, baseline, defined, changing, {}, {})
            return replace(without_memory(observed, split), runs_whole=runs_whole)
    return None


def has_one_answer(reference: Reference) -> bool:
    """Whether it has results, and the oracle gives the right value of each."""
    are_judged = (
        reference.outputs.keys() == reference.defined_outputs.keys() and reference.written.keys() == reference.changing
    )
    return are_judged and bool(reference.outputs or reference.written)


def without_memory(observed: Reference, split: Cutter) -> SplitReference:
    """Keeps only the form of the baseline's effects. Its call is on the originals, and its views are of those."""
    call, storages = observed.inputs.lent(), observed.baseline.call.storages

    def form(output: torch.Tensor) -> torch.Tensor:
        return _husk(output) if (at := owner_of(output, storages)) is None else view_like(call.storages[at], output)

    outputs = [form(each) if isinstance(each, torch.Tensor) else each for each in observed.baseline.outputs]
    defined, changing = {position: outputs[position] for position in observed.defined_outputs}, observed.changing
    changed = {position: observed.changed_elements(position) for position in changing}
    return SplitReference(
        observed.operator,
        observed.inputs,
        Effects(call, outputs),
        defined,
        changing,
        {},
        {},
        split=split,
        changed=changed,
    )


def _candidates(operator: Operator, inputs: Inputs) -> Iterator[Split]:
    shapes = [each.spec.shape for each in inputs.originals]
    largest = max(inputs.originals, key=lambda each: each.spec.nbytes).spec.shape if shapes else ()
    # A baseline that does not check its shapes could read out of bounds, so it is only cut along its batch.
    dims = [dim for dim, size in enumerate(largest) if size >= FEWEST_PIECES and (operator.checks_shapes or dim == 0)]
    lists = (each for each in vars(inputs.named).values() if isinstance(each, list))
    if not operator.checks_shapes and any(
        each[:1] == list(largest[:1]) and len(each) == len(largest) for each in lists
    ):
        return
    for dim in sorted(dims, key=lambda dim: -min(largest[dim], PIECES)):
        matching = [at for at, shape in enumerate(shapes) if shape[dim : dim + 1] == (largest[dim],)]
        alone = [[at] for at in matching if shapes[at] == largest] if operator.checks_shapes and matching[1:] else []
        yield from (Split(frozenset(each), dim, largest[dim], {}) for each in (matching, *alone))


def _confirmed(split: Split, inputs: Inputs) -> tuple[Split, frozenset[int]]:
    """The split with its outputs' dimensions, and the positions of the inputs that a call changes.

    Raises Unjudgeable unless the oracle gives two slices together just what it gives them apart.
    """
    first, second = (split.piece(inputs, start, 1).inputs for start in (0, 1))
    one = make_reference(first.operator, first)
    viewed = {owner_of(each, one.baseline.call.storages) for each in one.defined_outputs.values()} - {None}
    if not (has_one_answer(one) and viewed <= one.changing <= split.positions) or one.changes_layouts:
        raise Unjudgeable("its results are not all new tensors, or inputs that are cut, with one right value")
    positions, changing = list(one.outputs), one.changing
    del one
    apart, together = [_oracle(first), _oracle(second)], _oracle(split.piece(inputs, 0, 2).inputs)
    for position in changing:
        _joining_dim([each.call.tensors[position] for each in apart], together.call.tensors[position])
    dims = {at: _joining_dim([each.outputs[at] for each in apart], together.outputs[at]) for at in positions}
    return replace(split, dims=dims), changing


def _joining_dim(parts: list[torch.Tensor], joined: torch.Tensor) -> int:
    grown = [dim for dim, sizes in enumerate(zip(parts[0].shape, joined.shape, strict=False)) if sizes == (1, 2)]
    if len(grown) != 1 or not all(map(_is_same, parts, joined.split(1, grown[0]))):
        raise Unjudgeable("its slices depend on each other")
    return grown[0]


def _oracle(inputs: Inputs) -> Effects:
    return Effects.from_running("the float64 oracle", inputs.operator.oracle, inputs.wide_copy())


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    largest = float(first.abs().nan_to_num_(0, 0).max()) if first.numel() else 0.0
    return torch.allclose(first, second, SAME_IN_FLOAT64, SAME_IN_FLOAT64 * largest, equal_nan=True)


def _whole_baseline(operator: Operator, inputs: Inputs, split: Split, changing: frozenset[int]) -> Effects:
    """The baseline's effects on the whole case. It is known to leave alone all but the `changing` inputs."""
    whole = Effects.from_running("the baseline", operator.baseline, inputs.lent(copying=changing))
    if any(whole.outputs[position].shape[dim : dim + 1] != (split.size,) for position, dim in split.dims.items()):
        raise Unjudgeable("its outputs do not grow with its inputs")
    for piece in split.pieces(inputs):
        # The inputs that it changes are cut, and so are copies.
        own = Effects.from_running("the baseline", operator.baseline, piece.inputs.lent())
        pairs = [(piece.part_of(whole.outputs[at], dim), own.outputs[at]) for at, dim in split.dims.items()]
        pairs += [(piece.part_of(whole.call.tensors[at], split.dim), own.call.tensors[at]) for at in changing]
        if any(part.shape != alone.shape or far_elements(part, Target("", alone, None)).any() for part, alone in pairs):
            raise Unjudgeable("its pieces do not add up to the whole")
    return whole


def _extended_baseline(operator: Operator, inputs: Inputs, split: Split, changing: frozenset[int]) -> Effects:
    """The form that the baseline's effects would have on the whole case, from its effects on the first part of it."""
    if changing:
        raise Unjudgeable("it changes its inputs")
    one = split.piece(inputs, 0, 1).inputs
    first = Effects.from_running("the baseline", operator.baseline, one.lent())
    growing = [*(first.call.tensors[at] for at in split.positions), *(first.outputs[at] for at in split.dims)]
    length = max(min(PART_ELEMENTS // max(1, *(each.numel() for each in growing)), split.size // 2), 2)
    part = _whole_baseline(operator, split.piece(inputs, 0, length).inputs, replace(split, size=length), changing)
    outputs = list(part.outputs)
    for position, dim in split.dims.items():
        shape, like = [*outputs[position].shape], outputs[position]
        shape[dim] = split.size
        outputs[position] = torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=like.device)
    return Effects(inputs.lent(), outputs)


def _husk(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same shape, strides, dtype and device, whose elements must never be read."""
    husk = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    husk.untyped_storage().resize_(0)
    return husk
