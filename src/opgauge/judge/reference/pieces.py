"""This module cuts a case that is too large for the oracle into pieces, which are then judged one at a time.

That works where each slice of the outputs depends only on the same slice of the inputs, as with a batch of images. No
rule says where that is so. The oracle is asked whether two slices give together what they give apart, and the
baseline's answer on the whole case must then match its answers on the pieces.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from opgauge.judge.accuracy.compare import Target
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.inputs.layout import shares_memory
from opgauge.judge.reference.reference import Effects, Reference, far_elements, make_reference
from opgauge.ops.operator import Operator
from opgauge.records.errors import Unjudgeable

# Judging a piece takes up to about 20 times its bytes, so with this many it needs less than half of the whole case's.
PIECES = 48
FEWEST_PIECES = 16
# Sums in float64 differ by less than this when their order changes.
SAME_IN_FLOAT64 = 1e-9


@dataclass(frozen=True)
class Piece:
    """One part of a case, which is `length` long and starts at `start` along each output's dimension in `dims`."""

    inputs: Inputs
    start: int
    length: int
    dims: dict[int, int]

    def part_of(self, outputs: list[torch.Tensor], position: int) -> torch.Tensor:
        return outputs[position].narrow(self.dims[position], self.start, self.length)

    def effects(self, whole: Effects, reference: Reference) -> Effects:
        """What the call would have left behind if it had been given this piece alone."""
        outputs = list(reference.baseline.outputs)
        for position in self.dims:
            part = self.part_of(whole.outputs, position)
            outputs[position] = torch.empty_like(outputs[position], dtype=part.dtype).copy_(part)
        return Effects(self.inputs.copy(), outputs)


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
        return Piece(inputs.narrowed(self.positions, self.dim, start, length), start, length, self.dims)


@dataclass(frozen=True, kw_only=True)
class SplitReference(Reference):
    """The reference of a case that is judged in pieces. It has no targets, and its outputs have no memory."""

    split: Split

    def pieces(self) -> Iterator[tuple[Piece, Reference]]:
        for piece in self.split.pieces(self.inputs):
            yield piece, make_reference(piece.inputs.operator, piece.inputs)


def split_reference(operator: Operator, inputs: Inputs) -> SplitReference | None:
    """None if the case cannot be cut."""
    for candidate in _candidates(operator, inputs):
        with suppress(Unjudgeable):
            split = replace(candidate, dims=_output_dims(candidate, inputs))
            baseline = _whole_baseline(operator, inputs, split)
            defined = {position: baseline.outputs[position] for position in split.dims}
            return SplitReference(operator, inputs, baseline, defined, frozenset(), {}, {}, split=split)
    return None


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


def _output_dims(split: Split, inputs: Inputs) -> dict[int, int]:
    """Raises Unjudgeable unless the oracle gives two slices together just what it gives them apart."""
    first, second = (split.piece(inputs, start, 1).inputs for start in (0, 1))
    one = make_reference(first.operator, first)
    are_views = any(
        shares_memory(out, each) for out in one.defined_outputs.values() for each in one.baseline.call.storages
    )
    if one.changing or are_views or not one.outputs or one.outputs.keys() != one.defined_outputs.keys():
        raise Unjudgeable("its results are not all new tensors with one right value")
    positions = list(one.outputs)
    del one
    apart, together = [_oracle(first), _oracle(second)], _oracle(split.piece(inputs, 0, 2).inputs)
    dims = {}
    for position in positions:
        parts, joined = [each[position] for each in apart], together[position]
        grown = [dim for dim, sizes in enumerate(zip(parts[0].shape, joined.shape, strict=False)) if sizes == (1, 2)]
        if len(grown) != 1 or not all(map(_is_same, parts, joined.split(1, grown[0]))):
            raise Unjudgeable("its slices depend on each other")
        dims[position] = grown[0]
    return dims


def _oracle(inputs: Inputs) -> list[torch.Tensor]:
    return Effects.from_running("the float64 oracle", inputs.operator.oracle, inputs.wide_copy()).outputs


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    largest = float(first.abs().nan_to_num_(0, 0).max()) if first.numel() else 0.0
    return torch.allclose(first, second, SAME_IN_FLOAT64, SAME_IN_FLOAT64 * largest, equal_nan=True)


def _whole_baseline(operator: Operator, inputs: Inputs, split: Split) -> Effects:
    """The baseline's effects on the whole case, less its outputs' memory. It is known to leave its inputs alone."""
    whole = Effects.from_running("the baseline", operator.baseline, inputs.lent())
    if any(whole.outputs[position].shape[dim : dim + 1] != (split.size,) for position, dim in split.dims.items()):
        raise Unjudgeable("its outputs do not grow with its inputs")
    for piece in split.pieces(inputs):
        outputs = Effects.from_running("the baseline", operator.baseline, piece.inputs.lent()).outputs
        for position in split.dims:
            part = piece.part_of(whole.outputs, position)
            if part.shape != outputs[position].shape or far_elements(part, Target("", outputs[position], None)).any():
                raise Unjudgeable("its pieces do not add up to the whole")
    return Effects(whole.call, [_husk(each) if isinstance(each, torch.Tensor) else each for each in whole.outputs])


def _husk(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same shape, strides, dtype and device, whose elements must never be read."""
    husk = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    husk.untyped_storage().resize_(0)
    return husk
