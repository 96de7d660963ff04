"""Decides whether a generated call is a fair test: the baseline must accept it, and get it clearly right."""

import math
from dataclasses import replace
from functools import reduce

import torch

from opgauge.judge.accuracy.bound import Bound
from opgauge.judge.accuracy.compare import Target, measure_error
from opgauge.judge.candidate.errors import is_out_of_memory
from opgauge.judge.inputs.fills import Trait, fills_for
from opgauge.judge.inputs.inputs import Call, Input, Inputs
from opgauge.judge.inputs.layout import distinct_elements
from opgauge.judge.inputs.values import Variation, torch_dtype
from opgauge.judge.reference.reference import Effects, Reference, make_reference
from opgauge.judge.reference.second_opinion import check_second_opinion
from opgauge.judge.reference.sensitivity import SLIGHT
from opgauge.ops import find_operator
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy
from opgauge.records.arguments import Arguments
from opgauge.records.errors import NotApplicable, Unjudgeable
from opgauge.runtimes.runtime import Runtime

# Where the baseline itself uses more of the allowance than this, another honest kernel could be past it by chance.
BASELINE_SHARE = 0.5
# The values are scaled down by this, at most this often, while the answer nearly overflows its dtype.
SCALE_CUT = 16
MOST_CUTS = 3
# Even without a sum, a kernel rounds several intermediate values of the inputs' size.
LEAST_COHERENCE = 3
# Each output is compared by itself, and `split` can give one for each element.
MOST_OUTPUTS = 70
# If the slightest nudge moves an element by this share of the largest, float32's rounding can move it by all of that.
SATURATED = 0.01
MOST_REPEATS = 4096
_NUMBERS = ("number", "Optional[number]", "Tensor")


def largest_output(op: str, arguments: Arguments, runtime: Runtime) -> int | None:
    """The elements in the baseline's largest output, or None if it refuses the call or the rule leaves it out."""
    try:
        operator = find_operator(op, arguments, runtime.name)
        call = (inputs := Inputs(operator, 0, runtime.device)).copy()
        _require_searchable(operator, inputs)
        operator.require_safe(call.positional, call.keyword)
        outputs = Effects.of(call, call.run(operator.baseline)).outputs
        _require_same_shapes(operator, inputs, call)
        return max((each.numel() for each in outputs if isinstance(each, torch.Tensor)), default=1)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def fair_reference(op: str, arguments: Arguments, seed: int, runtime: Runtime, *, is_quick: bool = False) -> Reference:
    """Raises Unjudgeable, with the reason, for a call that is not a fair test.

    A quick one leaves the answer's sensitivity out of the bound where it can, since that takes several runs of the
    oracle. Its bound is tighter, so a kernel that passes it has passed, and one that does not needs the full one.
    """
    try:
        operator, variation = (
            find_operator(op, arguments, runtime.name),
            Variation(is_edge=True, is_sensitive=not is_quick),
        )
        for _ in range(MOST_CUTS):
            inputs = Inputs(operator, seed, runtime.device, variation)
            _require_searchable(operator, inputs)
            reference = with_coherence(make_reference(operator, inputs, most_outputs=MOST_OUTPUTS))
            if not any(map(_nearly_overflows, _targets(reference))):
                break
            variation = replace(variation, scale=variation.scale / SCALE_CUT)
        else:
            raise Unjudgeable("its answer overflows")
        _require_defined(reference)
        require_expressible(reference, runtime)
        check_second_opinion(reference)
        if operator.rule.rounds_statistics:
            reference = _with_rounded_statistics(reference)
        if operator.rule.saves_statistics:
            reference = _with_folding(reference, 0)
        elif operator.chain is not None:
            reference = reduce(_with_folding, reference.outputs, reference)
        # A chain's bound is found by dithering, and `make_reference` has held its baseline to another test.
        if operator.chain is None and not _is_clearly_right(reference):
            if is_quick and operator.rule.accuracy is Accuracy.ROUNDED:
                return fair_reference(op, arguments, seed, runtime)
            raise Unjudgeable("the baseline does not get it clearly right")
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, ArithmeticError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise Unjudgeable(f"its inputs cannot be made: {error}") from None
    return _with_free_statistics(reference) if operator.rule.saves_statistics else reference


def require_expressible(reference: Reference, runtime: Runtime) -> None:
    """Raises NotApplicable if the answer holds NaN or infinity, on a device that need not compute those."""
    if not (runtime.keeps_non_finite or all(target.oracle.isfinite().all() for target in _targets(reference))):
        raise NotApplicable(f"its answer is not finite, and {runtime.name} promises nothing about NaN and infinity")


def _require_searchable(operator: Operator, inputs: Inputs) -> None:
    if (is_searchable := operator.rule.is_searchable) is not None:
        call = inputs.copy()
        if not is_searchable(operator.bind(call.positional, call.keyword)):
            raise Unjudgeable("right kernels may disagree on it")


def with_coherence(reference: Reference) -> Reference:
    """Allows for what a sequential sum loses on inputs with a structure.

    Its partial sums may be as large as all its terms together, and each addition rounds one. Those errors add up like
    a random walk, or in a straight line where the terms are equal.
    """
    inputs = reference.inputs.originals
    is_repeated = any(map(_is_repeated, inputs))
    if not is_repeated and not any(each.spec.fill for each in inputs):
        return reference

    def widened(target: Target) -> Target:
        if (bound := target.bound) is None:
            return target
        coherence = max(LEAST_COHERENCE, math.sqrt(bound.terms) / 2, bound.terms / 8 * is_repeated)
        return replace(target, bound=replace(bound, coherence=coherence, largest=_largest(target)))

    outputs, written = ({at: widened(each) for at, each in of.items()} for of in (reference.outputs, reference.written))
    return replace(reference, outputs=outputs, written=written)


def _is_repeated(tensor: Input) -> bool:
    sizes_and_steps = zip(tensor.spec.shape, tensor.spec.strides, strict=True)
    return Trait.FLAT in _traits(tensor) or any(size > 1 and not step for size, step in sizes_and_steps)


def _traits(tensor: Input) -> Trait:
    spec = tensor.spec
    return Trait.NONE if spec.fill is None else fills_for(torch_dtype(spec.dtype), tensor.domain)[spec.fill].traits


def _with_folding(reference: Reference, at: int) -> Reference:
    """Allows for a norm that is folded into a scale and a shift, on a row of huge and equal values.

    Its two terms then cancel, and leave an error of any size. The sensitivity does not show that, since a norm's
    answer stops growing with the nudge. Such an element need only be finite.
    """
    target = reference.outputs.get(at)
    if target is None or target.bound is None or (sensitivity := target.bound.sensitivity) is None:
        return reference
    is_saturated = sensitivity * SLIGHT > SATURATED * max(_largest(target), 1)
    bound = replace(
        target.bound, sensitivity=sensitivity.masked_fill(is_saturated, torch.finfo(torch.float64).max / 2**64)
    )
    return replace(reference, outputs=reference.outputs | {at: replace(target, bound=bound)})


def _with_free_statistics(reference: Reference) -> Reference:
    first, *others = (each.dtype for each in reference.baseline.call.tensors)
    if all(dtype is first for dtype in others):
        return reference
    return replace(
        _with_rounded_statistics(reference), other_dtypes=dict.fromkeys(reference.outputs.keys() - {0}, first)
    )


def _with_rounded_statistics(reference: Reference) -> Reference:
    """Allows the outputs after the first the rounding of the first input's dtype."""
    first, outputs = reference.baseline.call.tensors[0].dtype, dict(reference.outputs)
    for at in outputs.keys() - {0}:
        if (bound := outputs[at].bound) is not None and torch.finfo(first).eps > torch.finfo(bound.dtype).eps:
            outputs[at] = replace(outputs[at], bound=replace(bound, dtype=first))
    return replace(reference, outputs=outputs)


def _targets(reference: Reference) -> list[Target]:
    return [*reference.outputs.values(), *reference.written.values()]


def _nearly_overflows(target: Target) -> bool:
    """There, whether the answer is infinite depends on the order of its roundings."""
    if target.bound is None or target.oracle.is_complex():
        return False
    return _largest(target) > torch.finfo(target.bound.dtype).max / 2


def _largest(target: Target) -> float:
    """The size of its largest finite element."""
    return float(target.oracle.abs().nan_to_num(0, 0).max()) if target.oracle.numel() else 0.0


def _require_defined(reference: Reference) -> None:
    tensors, inputs = reference.baseline.call.tensors, reference.inputs.originals
    if any(distinct_elements(tensors[at]) < tensors[at].numel() for at in reference.changing):
        raise Unjudgeable("it writes to a tensor whose elements share memory")
    _require_same_shapes(reference.operator, reference.inputs, reference.baseline.call)
    traits, integer_traits = Trait.NONE, Trait.NONE
    for each in inputs:
        traits |= _traits(each)
        integer_traits |= Trait.NONE if each.spec.dtype.is_float else _traits(each)
    bounds = [target.bound for target in _targets(reference) if target.bound is not None]
    if Trait.SMALL in traits and any(0 < bound.typical < torch.finfo(bound.dtype).tiny for bound in bounds):
        raise Unjudgeable("its answer underflows")
    if reference.operator.is_pointwise and any(map(_is_subnormal, bounds)):
        raise Unjudgeable("its answer is subnormal, so an intermediate value in that dtype would have few bits")
    if Trait.EXTREME in integer_traits and bounds:
        raise Unjudgeable("its answer depends on when a large integer is rounded to a float")
    operator = reference.operator
    flat_sizes = (size for each in inputs if Trait.FLAT in _traits(each) for size in each.spec.shape)
    if operator.chain and max(flat_sizes, default=0) > MOST_REPEATS:
        raise Unjudgeable("the errors of so many equal terms add up in a straight line, which dithering does not show")
    is_exact = not bounds or Trait.NON_FINITE in traits
    if is_exact and tensors and not all(_holds(tensors[0].dtype, each) for each in _numbers(reference)):
        raise Unjudgeable("its answer depends on when a number is converted to the tensor's dtype")
    if (
        Trait.NON_FINITE in traits
        and operator.rule.accuracy is Accuracy.SUM
        and getattr(reference.inputs.named, "alpha", 1) == 0
    ):
        raise Unjudgeable("with an alpha of 0, a product may or may not be computed")


def _is_subnormal(bound: Bound) -> bool:
    """Whether a typical element is. One that rounds to zero is not."""
    limits = torch.finfo(bound.dtype)
    return limits.tiny * limits.eps / 2 < bound.typical < limits.tiny


def _require_same_shapes(operator: Operator, inputs: Inputs, call: Call) -> None:
    pairs = zip(inputs.originals, call.tensors, strict=True)
    if not operator.changes_only_metadata and any(each.spec.shape != tensor.shape for each, tensor in pairs):
        raise Unjudgeable("the baseline resizes an `out=` argument, which PyTorch has deprecated")


def _numbers(reference: Reference) -> list[float]:
    """The call's scalar operands, as against its axes, sizes and modes."""
    given = (
        getattr(reference.inputs.named, name) for name, kind in reference.operator.types.items() if kind in _NUMBERS
    )
    return [each for each in given if type(each) in (int, float)]


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    if dtype is torch.bool:
        return True
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max and number % 1 == 0


def _is_clearly_right(reference: Reference) -> bool:
    baseline = reference.baseline
    outputs = baseline.comparable(reference.operator)
    pairs = [(outputs[at], target) for at, target in reference.outputs.items()]
    for actual, target in [*pairs, *((baseline.call.tensors[at], each) for at, each in reference.written.items())]:
        error = measure_error(actual, target)
        if error.worst > BASELINE_SHARE or error.rms > BASELINE_SHARE * error.rms_limit:
            return False
    return True
