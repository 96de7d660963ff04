"""The timed calls of a user's kernel on a GPU, which are checked many at a time.

A check of each call would take a dozen launches and a wait, far longer than most kernels. So all that a call leaves
behind, its inputs included, is copied to a row of a rack with one launch. When the racks are full, a few launches
compare the kernel's with the baseline's. Only if those differ by too much are the pairs checked one by one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from opgauge.judge.accuracy.compare import all_same_bits
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.inputs.layout import PLAIN_TYPES, copy_bits, flat_memory
from opgauge.judge.reference.pieces import SplitReference
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.judge.timing.calls import CheckedCalls, SideName
from opgauge.judge.timing.screen import form_of
from opgauge.judge.timing.shelf import own_outputs, poison
from opgauge.records.arguments import Arguments
from opgauge.runtimes.runtime import Runtime, Work

# The first look at the times comes after 9 pairs, counting the warm-up.
MOST_ROWS = 9
# A rack has fewer rows if it would otherwise be larger than this.
RACK_BYTES = 2**28
# Both racks, the inputs of the turns and the screen's work all fit in this many times one rack's bytes.
MEMORY_FACTOR = 12


def checked_calls(
    reference: Reference, first: Effects, examine: Callable[[Inputs, Effects], None], tolerance: float, runtime: Runtime
) -> CheckedCalls:
    """On a CPU, checking many calls at once would leave the caches colder for the next call than for the others."""
    if runtime.has_slow_waits and (rows := _rows_for(reference, first, runtime.free_bytes)):
        return BatchedCalls(reference, first, examine, tolerance, rows=rows)
    return CheckedCalls(reference, first, examine, tolerance)


def _rows_for(reference: Reference, first: Effects, free_bytes: Callable[[], int]) -> int:
    """How many pairs of calls can be checked at once. It is 0 if each must be checked as it comes."""
    if isinstance(reference, SplitReference) or reference.is_random or reference.changes_layouts:
        return 0
    sides = first, reference.baseline
    outputs = [each.outputs[at] for each in sides for at in reference.outputs]
    if not all(each.layout is torch.strided and not (each.is_conj() or each.is_neg()) for each in outputs):
        return 0
    own, stock = (own_outputs(each, reference.outputs) for each in sides)
    nbytes = sum(each.nbytes for each in (*first.call.storages, *(flat_memory(first.outputs[at]) for at in own)))
    rows = min(max(RACK_BYTES // max(nbytes, 1), 1), MOST_ROWS)
    return rows if own == stock and first.call.storages and MEMORY_FACTOR * rows * nbytes < free_bytes() else 0


class _Places:
    """The memory of the calls' inputs. `pattern` is a guarded copy that no function has had.

    Each call gets new tensors and lists, so that nothing lasts of what an earlier call did to those objects.
    """

    def __init__(self, pattern: Call) -> None:
        self.guards, self._pattern = pattern.guards, pattern
        self._views = [(each.shape, each.stride(), each.storage_offset()) for each in pattern.tensors]
        self._arguments = Arguments(pattern.positional, pattern.keyword)

    def filled(self, inputs: Inputs) -> Call:
        pattern = self._pattern
        copy_bits(pattern.storages, [each.storage for each in inputs.originals])
        tensors = [storage.as_strided(*view) for storage, view in zip(pattern.storages, self._views, strict=True)]
        new = dict(zip(map(id, pattern.tensors), tensors, strict=True))
        made = self._arguments.map(lambda each: new.get(id(each), each))
        return Call(made.positional, made.keyword, tensors, pattern.storages, self.guards)


class _Rack:
    """One side's copies of its latest calls. It has a tensor for each input and each output, with a row for each call.

    `usual` is a call of that side, like every other that it takes in all but its values.
    """

    def __init__(self, usual: Effects, judged: list[int], rows: int) -> None:
        self.form = form_of(usual)
        self._own, self._input_count = own_outputs(usual, judged), len(usual.call.storages)
        self._tensors = [each.new_empty((rows, len(each))) for each in self._memories(usual)]
        self._rows = list(zip(*(each.unbind() for each in self._tensors), strict=True))
        # The other outputs are views of the inputs or have no values to judge, so any call's will do.
        self._outputs = list(usual.outputs)
        for at, tensor in zip(self._own, self._tensors[self._input_count :], strict=True):
            output = usual.outputs[at]
            shape, strides = (rows, *output.shape), (tensor.stride(0), *output.stride())
            self._outputs[at] = tensor.as_strided(shape, strides)

    def keep(self, effects: Effects, row: int) -> None:
        """Copies the call, and poisons its outputs, or the next call could find a right answer in its new memory."""
        with torch._C._InferenceMode(True):
            copy_bits(self._rows[row], self._memories(effects))
            for at in self._own:
                poison(effects.outputs[at])

    def inputs(self, rows: int | slice) -> list[torch.Tensor]:
        return [each[rows] for each in self._tensors[: self._input_count]]

    def outputs(self, rows: int | slice) -> dict[int, torch.Tensor]:
        return {at: self._outputs[at][rows] for at in self._own}

    def effects(self, call: Call, row: int) -> Effects:
        """Gives the call's inputs the values that they were left with."""
        copy_bits(call.storages, self.inputs(row))
        own = self.outputs(row)
        return Effects(call, [own.get(at, each) for at, each in enumerate(self._outputs)])

    def _memories(self, effects: Effects) -> list[torch.Tensor]:
        return [*effects.call.storages, *(flat_memory(effects.outputs[at]) for at in self._own)]


@dataclass
class _Pair:
    """The inputs of a call of each side, and the sides that have had them. `number` is that of the kernel's call."""

    inputs: Inputs
    sides: set[SideName] = field(default_factory=set)
    number: int = 0


class BatchedCalls(CheckedCalls):
    """Checked calls whose pairs wait in `rows` rows. Once a call has an unusual form, each is checked as it comes."""

    gives_views = True

    def __init__(
        self,
        reference: Reference,
        first: Effects,
        examine: Callable[[Inputs, Effects], None],
        tolerance: float,
        rows: int,
    ) -> None:
        super().__init__(reference, first, examine, tolerance)
        self._is_batching, self._rows, self._judged = True, rows, list(reference.outputs)
        self._racks: dict[SideName, _Rack] = {}
        self._pairs: list[_Pair] = []
        self._places: _Places | None = None
        # For each side, the descriptions of calls that were found to have the usual form. Few differ.
        self._usual: dict[SideName, set[object]] = {"kernel": set(), "baseline": set()}
        # Whether the two sides have given the very same answers so far, as they do for most simple operators.
        self._are_identical = True

    def begin(self, side: SideName) -> None:
        if not self._is_batching:
            super().begin(side)
        elif not self._pairs or side in self._pairs[-1].sides or len(self._pairs[-1].sides) == 2:
            self._end_pair()
            if len(self._pairs) == self._rows:
                self._check_pairs()
            self._inputs = self.unseen_inputs()
            self._pairs.append(_Pair(self._inputs))

    def arguments(self) -> Call:
        if not self._is_batching or self._call is None:
            return super().arguments()
        assert self._inputs is not None
        if self._places is None or self._places.guards is not self._call.guards:
            self._places = _Places(self._inputs.guarded_copy(reusing=self._call))
        self._call = self._places.filled(self._inputs)
        return self._call

    def end(self, side: SideName, outputs: Work) -> None:
        if self._is_batching:
            assert self._call is not None
            if self._keep(side, Effects.of(self._call, outputs())):
                self._kernel_calls += side == "kernel"
                self._pairs[-1].number = self._kernel_calls
                if len(self._pairs) == self._rows and len(self._pairs[-1].sides) == 2:
                    self._check_pairs()
                return
            self._is_batching = False
        super().end(side, outputs)

    def finish(self) -> None:
        self._stop_batching()
        super().finish()

    def check_apart(self, inputs: Inputs, call: Call, returned: object) -> None:
        self._stop_batching()
        super().check_apart(inputs, call, returned)

    def _stop_batching(self) -> None:
        self._pair_untimed()
        self._end_pair()
        self._check_pairs()
        self._is_batching, self._places = False, None
        self._racks.clear()

    def _keep(self, side: SideName, effects: Effects) -> bool:
        """Puts a call of the latest pair in its rack, if it has the usual form."""
        if (description := _described(effects)) not in self._usual[side]:
            if side not in self._racks:
                if side == "kernel" and form_of(effects) != self._usual_form:
                    return False
                self._racks[side] = _Rack(effects, self._judged, self._rows)
            elif form_of(effects) != self._racks[side].form:
                return False
            if description is not None:
                self._usual[side].add(description)
        self._racks[side].keep(effects, len(self._pairs) - 1)
        self._pairs[-1].sides.add(side)
        return True

    def _end_pair(self) -> None:
        """A lone call of the kernel gets an untimed partner, and a lone call of the baseline is dropped."""
        if self._pairs and "kernel" not in self._pairs[-1].sides:
            self._pairs.pop()
        elif self._pairs and "baseline" not in self._pairs[-1].sides:
            self._call = call = self._pairs[-1].inputs.guarded_copy(reusing=self._call)
            self._keep("baseline", Effects.of(call, call.run(self._operator.baseline)))

    def _check_pairs(self) -> None:
        pairs, self._pairs = self._pairs, []
        if not pairs or (all(len(pair.sides) == 2 for pair in pairs) and self._agree(slice(len(pairs)))):
            return
        latest = self._kernel_calls
        for row, pair in enumerate(pairs):
            self._inputs, self._kernel_calls = pair.inputs, pair.number
            self._call = call = pair.inputs.guarded_copy(reusing=self._call)
            for side in sorted(pair.sides):
                self._check(side, self._racks[side].effects(call, row))
            self._pair_untimed()
            self._release_outputs()
        self._kernel_calls = latest

    @torch.inference_mode()
    def _agree(self, rows: slice) -> bool:
        """Whether the kernel left its inputs as the baseline did, and each of its answers would pass the screen."""
        racks = self._racks["kernel"], self._racks["baseline"]
        inputs = list(zip(*(each.inputs(rows) for each in racks), strict=True))
        own, stock = (each.outputs(rows) for each in racks)
        if own.keys() != stock.keys() or any(own[at].shape != stock[at].shape for at in own):
            return False
        if self._are_identical:
            are_alike = all((own[at].stride(), own[at].dtype) == (stock[at].stride(), stock[at].dtype) for at in own)
            self._are_identical = are_alike and _are_same([*inputs, *((own[at], stock[at]) for at in own)])
        if self._are_identical:
            return True
        written = {at: pair for at, pair in enumerate(inputs) if at in self._changing}
        outputs = {at: (own[at], stock[at]) for at in own}
        fixed = [pair for at, pair in enumerate(inputs) if at not in written]
        return _are_same(fixed) and self._screen.passes_rows(written, outputs)


def _are_same(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    return all_same_bits([(flat_memory(one), flat_memory(other)) for one, other in pairs if one.numel()])


def _described(effects: Effects) -> object:
    """All that decides a call's form. It is quicker to find, but differs with the addresses. None if it is unusual."""
    described: list[object] = []
    for each in (*effects.call.tensors, *effects.outputs):
        if each is None:
            described.append(None)
        elif type(each) in PLAIN_TYPES and each.layout is torch.strided and not each.is_nested:
            storage = each.untyped_storage()
            described += each.data_ptr(), each.shape, each.stride(), each.dtype, storage.data_ptr(), storage.nbytes()
        else:
            return None
    return tuple(described)
