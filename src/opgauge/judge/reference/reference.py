"""What a right kernel does on a case: the baseline's behaviour, and the oracle's values."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opgauge.judge.accuracy.bound import Bound, row_excess, typical_size
from opgauge.judge.accuracy.compare import Target, all_same_bits, same_bits, same_values
from opgauge.judge.candidate.errors import is_out_of_memory
from opgauge.judge.inputs.inputs import Call, Inputs, widen
from opgauge.judge.reference.chains import require_fair
from opgauge.judge.reference.sensitivity import measure_sensitivity
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy
from opgauge.records.errors import Unjudgeable

# Well above the errors of half precision, and well below those of a misread attribute.
ROUGHLY = 0.05
# With fewer, all of a tensor may have cancelled by chance, and its own size says nothing of its terms'.
FEW_ELEMENTS = 16
# A chain's usual bound allows for sums of at most this many terms. Dithered runs find what longer ones need, and they
# stand in for the sensitivity of inputs with more elements than this, which would take many runs of the oracle.
CHAIN_TERMS = 256
MOST_NUDGED_IN_A_CHAIN = 2**22

# Four of float32's steps, relative to a quantised value or to the range of a byte that it may have cancelled from.
NEAR_TIE = 2**-21
BYTE_RANGE = 256

COUNTED_AT_ONCE = 2**24

_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Effects:
    """What one call left behind: its outputs, and its own copy of the arguments."""

    call: Call
    outputs: list[Any]

    @classmethod
    def of(cls, call: Call, returned: Any) -> "Effects":
        outputs = [
            torch.tensor(value, dtype=_SCALAR_DTYPES[type(value)]) if type(value) in _SCALAR_DTYPES else value
            for value in cls.leaves(returned)
        ]
        return cls(call, outputs)

    @staticmethod
    def leaves(returned: Any) -> list[Any]:
        return tree_leaves(returned) if isinstance(returned, tuple | list) else [returned]

    @classmethod
    def from_running(cls, party: str, function: Callable[..., Any], call: Call) -> "Effects":
        """For one of the judge's own parties, whose exception means that the case cannot be judged."""
        try:
            return cls.of(call, call.run(function))
        except Exception as error:
            raise Unjudgeable(f"{party} raised {type(error).__name__}: {error}") from error

    def comparable(self, operator: Operator) -> list[Any]:
        """The outputs, in a form that every right answer shares. Raises ValueError for an invalid one."""
        if operator.rule.canonical is None:
            return self.outputs
        return operator.rule.canonical(operator.bind(self.call.positional, self.call.keyword), self.outputs)


@dataclass(frozen=True)
class Reference:
    """What a kernel's call on these inputs is compared with."""

    operator: Operator
    inputs: Inputs
    baseline: Effects
    # The baseline's outputs that mean something, by position.
    defined_outputs: dict[int, torch.Tensor]
    # Positions of the inputs that a call may change. Any other must stay as it was.
    changing: frozenset[int]
    # What outputs and changed inputs must hold, by position. A random operator has none.
    outputs: dict[int, Target]
    written: dict[int, Target]
    is_random: bool = False
    # By position, another dtype than the baseline's that an output may have.
    other_dtypes: dict[int, torch.dtype] = field(default_factory=dict)
    # False if the baseline crashes on these inputs, and has only been given pieces of them.
    runs_whole: bool = True

    def changed_elements(self, position: int) -> int:
        """How many elements of this input's storage the baseline changed."""
        before, after = self.inputs.originals[position].storage, self.baseline.call.storages[position]
        # In blocks, since the comparison is as large as what it compares.
        blocks = zip(before.split(COUNTED_AT_ONCE), after.split(COUNTED_AT_ONCE), strict=True)
        differences = (old.view(torch.uint8) != new.view(torch.uint8) for old, new in blocks)
        return int(sum(each.view(-1, before.element_size()).any(1).count_nonzero() for each in differences))

    @property
    def changes_layouts(self) -> bool:
        """Whether a call changes an argument's shape, strides or place, which is the host's work."""
        pairs = zip(self.baseline.call.tensors, self.inputs.lent().tensors, strict=True)
        is_moved = any((after.shape, after.stride()) != (before.shape, before.stride()) for after, before in pairs)
        return is_moved or self.operator.changes_only_metadata


def make_reference(operator: Operator, inputs: Inputs, *, most_outputs: float = math.inf) -> Reference:
    if operator.fallback is None:
        return _reference(operator, inputs, most_outputs)
    with suppress(Unjudgeable):
        reference = _reference(operator, inputs, most_outputs)
        outputs = reference.baseline.comparable(operator)
        # An imprecise baseline loosens the bound. One that computes something else would void it.
        if not any(far_elements(outputs[i], target).any() for i, target in reference.outputs.items()):
            return reference
    return _reference(operator.fallback, inputs, most_outputs)


def far_elements(answer: torch.Tensor, target: Target) -> torch.Tensor:
    """Marks the elements that are further from the oracle than any rounding could put them."""
    wanted = target.oracle.to(answer.dtype).double()
    # One step of a quantised output may be a large share of its value.
    least = max(ROUGHLY * typical_size(wanted), target.spread is not None)
    return ~torch.isclose(answer.double(), wanted, ROUGHLY, float(least), equal_nan=True)


def _reference(operator: Operator, inputs: Inputs, most_outputs: float) -> Reference:
    reference = observe_baseline(operator, inputs)
    rule, baseline = operator.rule, reference.baseline
    if len(baseline.outputs) > most_outputs:
        raise Unjudgeable(f"it has more than {most_outputs} outputs")
    if rule.accuracy is Accuracy.METADATA or reference.is_random:
        return reference

    def answer(effects: Effects) -> list[Any]:
        return [*effects.comparable(operator), *(effects.call.tensors[i] for i in sorted(judged_inputs))]

    def ask_oracle(call: Call, instead: Callable[..., Any] | None = None) -> list[Any]:
        return answer(Effects.from_running("the float64 oracle", instead or operator.oracle, call))

    def ask_if_safe(nudged: Call) -> list[Any]:
        operator.require_safe(nudged.positional, nudged.keyword)
        return ask_oracle(nudged)

    judged_inputs = {i for i in reference.changing if inputs.originals[i].parameter not in rule.scratch}
    if rule.canonical is not None:
        # An `out=` argument is judged as the output that it is, in the form that all right answers share.
        judged_inputs -= {i for i in judged_inputs if any(baseline.call.tensors[i] is out for out in baseline.outputs)}
    stock, wide = answer(baseline), _first_answer(reference, ask_oracle)
    magnitudes: list[Any] = (
        ask_oracle(_absolute(inputs.wide_copy()), rule.magnitude)
        if rule.accuracy is Accuracy.SUM
        else [None] * len(wide)
    )
    terms = rule.terms(inputs.named) if rule.terms else _likely_terms(reference)
    terms = terms if operator.chain is None else min(terms, CHAIN_TERMS)
    judged = [*reference.defined_outputs, *range(len(baseline.outputs), len(wide))]
    floats = {at: wide[at] for at in judged if wide[at] is not None and wide[at].is_floating_point()}
    few = {at for at, each in floats.items() if 0 < each.numel() < FEW_ELEMENTS and terms > 1}
    wanted = {at: each for at, each in floats.items() if inputs.are_sensitive or at in few}
    if operator.chain is not None and sum(len(each.storage) for each in inputs.originals) > MOST_NUDGED_IN_A_CHAIN:
        wanted = {}
    sensitivities = (
        measure_sensitivity(wanted, inputs, ask_if_safe, both_ways=operator.is_pointwise)
        if rule.accuracy is Accuracy.ROUNDED
        else {}
    )

    def target(label: str, at: int) -> Target:
        like, oracle = stock[at], wide[at].to(widen(wide[at].dtype))
        if operator.chain is not None and like.is_floating_point() != oracle.is_floating_point():
            raise Unjudgeable(f"the baseline and the float64 oracle differ in the dtype of {label}")
        if oracle.shape != like.shape:
            raise Unjudgeable(f"the baseline and the float64 oracle differ in the shape of {label}")
        if oracle.is_floating_point() and not (like.is_floating_point() or like.is_complex()):
            return _quantised_target(label, oracle)
        if rule.accuracy is Accuracy.EXACT or not (like.is_floating_point() or like.is_complex()):
            return Target(label, oracle, None)
        magnitude = None if magnitudes[at] is None else magnitudes[at].real.abs()
        typical = max(typical_size(oracle), typical_size(sensitivities[at]) if at in few & sensitivities.keys() else 0)
        excess = row_excess(oracle, typical) if rule.rows_differ_in_size and oracle.numel() else None
        bound = Bound(like.dtype, typical, terms, magnitude, sensitivities.get(at), excess, rule.gives_log_scores)
        return Target(label, oracle, bound)

    count = len(baseline.outputs)
    outputs = {i: target(operator.output_label(i, count), i) for i in reference.defined_outputs if wide[i] is not None}
    written = {
        i: target(f"argument `{inputs.originals[i].label}`", len(wide) - len(judged_inputs) + at)
        for at, i in enumerate(sorted(judged_inputs))
    }
    if operator.chain is not None and inputs.variation.is_edge:
        changed = ((baseline.call.tensors[i], each) for i, each in written.items())
        require_fair(inputs, [*((stock[i], each) for i, each in outputs.items()), *changed])
    return replace(reference, outputs=outputs, written=written)


def _first_answer(reference: Reference, ask_oracle: Callable[[Call], list[Any]]) -> list[Any]:
    """The oracle's, unless the baseline has lost a write, as cuDNN's batch norm does by updating a dense copy."""
    inputs = reference.inputs
    answer = ask_oracle(call := inputs.wide_copy())
    for at, each in enumerate(inputs.originals if inputs.variation.is_edge else ()):
        before, after = each.view(each.storage), call.tensors[at]
        is_suspect = at not in reference.changing and not before.is_contiguous()
        if is_suspect and not same_values(before.to(after.dtype), after):
            raise Unjudgeable(f"the oracle updates `{each.label}`, and with these strides the baseline does not")
    return answer


def _quantised_target(label: str, unrounded: torch.Tensor) -> Target:
    """Where float32's errors could tip a value over a tie, the integers on both sides of it are right."""
    rounded = unrounded.round()
    is_near_tie = 0.5 - (unrounded - rounded).abs() <= NEAR_TIE * unrounded.abs().clamp_min(BYTE_RANGE)
    # From a tie, those two are half a step away and the next ones one and a half.
    return Target(label, unrounded.where(is_near_tie, rounded), None, spread=is_near_tie.double())


def observe_baseline(operator: Operator, inputs: Inputs) -> Reference:
    """A reference that has no targets yet."""
    call = inputs.copy()
    operator.require_safe(call.positional, call.keyword)
    before = _generator_states(inputs) if operator.may_be_random else []
    try:
        baseline = Effects.from_running("the baseline" if operator.is_stock else "the oracle", operator.baseline, call)
    except Unjudgeable as error:
        cause, blame = error.__cause__, operator.chain and operator.chain.blame
        # The reference is not at fault if this device lacks the memory for it, or one of its operators.
        if blame and cause and not (is_out_of_memory(cause) or isinstance(cause, NotImplementedError)):
            raise blame(cause) from cause
        raise
    is_random = operator.may_be_random and not all(map(torch.equal, before, _generator_states(inputs)))
    if any(
        storage.untyped_storage().nbytes() > each.storage.nbytes
        for storage, each in zip(call.storages, inputs.originals, strict=True)
    ):
        raise Unjudgeable("the baseline gives an argument more memory, which the kernel's guarded copy cannot get")
    meant = operator.rule.meaningful_outputs
    defined = {i: each for i, each in enumerate(baseline.outputs) if each is not None and (meant is None or i < meant)}
    # ATen may compute a gradient that was not asked for, and a kernel need not.
    for position, is_asked in enumerate(getattr(inputs.named, "output_mask", None) or ()):
        if not is_asked and len(baseline.outputs) == len(inputs.named.output_mask):
            defined.pop(position, None)
    for output in defined.values():
        if not isinstance(output, torch.Tensor) or not (output.layout is torch.strided or operator.rule.canonical):
            raise Unjudgeable("the baseline returns something other than dense tensors")
    # Watching finds the writes that a schema leaves out, such as batch norm's running statistics.
    declared = operator.writes | operator.rule.scratch
    changing = {i for i, each in enumerate(inputs.originals) if each.parameter in declared}
    others = {i: (each.storage, call.storages[i]) for i, each in enumerate(inputs.originals) if i not in changing}
    if not all_same_bits(list(others.values())):
        changing |= {i for i, pair in others.items() if not same_bits(*pair)}
    return Reference(operator, inputs, baseline, defined, frozenset(changing), {}, {}, is_random)


def _generator_states(inputs: Inputs) -> list[torch.Tensor]:
    if inputs.generator is not None:
        return [inputs.generator.get_state()]
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _absolute(call: Call) -> Call:
    for storage in call.storages:
        if storage.is_complex():
            storage.copy_(storage.abs())
        elif storage.is_floating_point():
            storage.abs_()
    call.keyword.update({name: abs(call.keyword[name]) for name in ("alpha", "beta") if name in call.keyword})
    return call


def _likely_terms(reference: Reference) -> int:
    """A reduction's length is a dimension of an input, or what the largest input shrinks by."""
    inputs = reference.baseline.call.tensors
    longest = max((size for tensor in inputs for size in tensor.shape), default=1)
    largest = max((tensor.numel() for tensor in inputs), default=1)
    smallest = min((each.numel() for each in reference.defined_outputs.values() if each.numel()), default=1)
    return max(longest, largest // smallest, 1)
