"""A job's test set-up: the inputs and the reference for a recorded case, or for an edge case derived from it."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from opgauge.cases.edges.derive import STRIDED, edge_arguments
from opgauge.definitions.operators import DefinedCase
from opgauge.judge.checks import Checker, Wrong
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.inputs.values import Variation
from opgauge.judge.reference.fairness import fair_reference, require_expressible
from opgauge.judge.reference.golden import check_golden_outputs
from opgauge.judge.reference.on_host import host_reference
from opgauge.judge.reference.pieces import SplitReference, split_reference
from opgauge.judge.reference.reference import Reference, make_reference
from opgauge.judge.reference.second_opinion import check_second_opinion
from opgauge.ops import find_operator
from opgauge.ops.operator import Operator
from opgauge.ops.rule import FIT_ERRORS
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.errors import NotApplicable, Unjudgeable
from opgauge.records.job import Cutting, Job
from opgauge.runtimes.runtime import Runtime

# The original, and copies for the baseline and the kernel, each with an output as large.
NARROW_COPIES = 5
# The oracle's input and output.
WIDE_COPIES = 2
# A case that is judged in pieces needs at most this many times its bytes.
SPLIT_COPIES = 4
# The scale is cut by this, at most this often, while the answer overflows its dtype.
SCALE_CUT = 4
MOST_CUTS = 6

_VARIATIONS = {
    # Past where exp overflows in float32.
    "large_values": Variation(scale=40),
    # A variance of the size of a usual epsilon.
    "small_values": Variation(scale=0.003),
    "positive_mean": Variation(shift=6),
    "negative_mean": Variation(shift=-6),
    "ties": Variation(ties=True),
    "zeros": Variation(scale=0),
    "non_finite": Variation(planted=(math.nan, math.inf, -math.inf)),
    "misaligned": Variation(offset=1),
}


class TooLarge(Unjudgeable):
    """A case that would not fit in the memory that is free."""


def reference_for(job: Job, runtime: Runtime, defined: DefinedCase | None = None) -> tuple[Reference, str]:
    """With the text of the arguments that it is for. Raises NotApplicable for an edge case that does not count."""
    recorded = parse_arguments(args := job.case.args)
    if job.edge is None:
        if defined is not None:
            refer = _way_that_fits(job, recorded, job.case.nbytes, runtime)
            return refer(defined.recorded, Inputs(defined.recorded, job.settings.seed, runtime.device)), args
        reference = _finite_reference(job, recorded, Variation(), runtime, job.case.nbytes)
        check_golden_outputs(reference, job.case.expected)
        check_second_opinion(_with_targets(reference), settled=[each.position for each in job.case.expected])
        return reference, job.case.args
    if job.is_generated_call:
        return fair_reference(job.case.op, parse_arguments(job.edge), job.settings.seed, runtime), job.edge
    if job.edge == "non_finite" and not runtime.keeps_non_finite:
        raise NotApplicable(f"{runtime.name} promises nothing about NaN and infinity")
    variation, reason = replace(_VARIATIONS.get(job.edge, Variation()), is_edge=True), "it changes nothing in this case"
    try:
        operator = find_operator(job.case.op, recorded, runtime.name)
    except Unjudgeable as error:
        raise NotApplicable(str(error)) from None
    if job.edge in STRIDED and not operator.rule.takes_any_strides:
        raise NotApplicable("the operator does not take other strides")
    written = [i for i, name in enumerate(operator.parameters[: len(recorded.positional)]) if name in operator.writes]
    recorded_misfits = _misfits(operator, recorded)
    for arguments in edge_arguments(
        job.edge, recorded.without_distributions(), written, is_defined=defined is not None
    ):
        if _misfits(operator, arguments) - recorded_misfits:
            reason = "its shapes would not fit together"
            continue
        try:
            reference = _finite_reference(job, arguments, variation, runtime, 0)
            require_expressible(reference, runtime)
            Checker(reference, strict=True).check(reference.baseline)
            check_second_opinion(reference)
            return reference, str(arguments)
        except (TooLarge, NotApplicable, torch.OutOfMemoryError):
            raise
        except (Unjudgeable, Wrong, RuntimeError, ValueError, IndexError) as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            reason = f"the baseline does not pass it: {error}"
            runtime.synchronize()
    raise NotApplicable(reason)


def _misfits(operator: Operator, arguments: Arguments) -> set[str]:
    """The tensors whose shapes do not follow from the others'. An operator that trusts its caller may not notice."""
    try:
        named = operator.bind(arguments.positional, arguments.keyword)
        fitted = operator.fit(named) if operator.fit else {}
    except FIT_ERRORS:
        # The baseline decides about such a call.
        return set()
    given = {name: getattr(named, name, None) for name, shape in fitted.items() if isinstance(shape, tuple)}
    return {name for name, spec in given.items() if isinstance(spec, TensorSpec) and spec.shape != fitted[name]}


def _finite_reference(job: Job, arguments: Arguments, variation: Variation, runtime: Runtime, nbytes: int) -> Reference:
    operator = find_operator(job.case.op, arguments, runtime.name)
    refer = _way_that_fits(job, arguments, nbytes, runtime)
    can_be_scaled = any(spec.dtype.is_float and spec.values is None and not spec.dist for spec in arguments.tensors())
    for _ in range(MOST_CUTS):
        reference = refer(operator, Inputs(operator, job.settings.seed, runtime.device, variation))
        if not (can_be_scaled and _overflows(_with_targets(reference))):
            break
        variation = replace(variation, scale=variation.scale / SCALE_CUT)
    return reference


def _with_targets(reference: Reference) -> Reference:
    """The reference itself, or its first piece."""
    return next(reference.pieces())[1] if isinstance(reference, SplitReference) else reference


def _way_that_fits(
    job: Job, arguments: Arguments, nbytes: int, runtime: Runtime
) -> Callable[[Operator, Inputs], Reference]:
    """A function that makes the reference, in pieces or on the host if it must. TooLarge says that there is no room."""
    # A definition's outputs may be tiny. If they are not and memory runs out, the job is tried again in pieces.
    needed = _bytes_needed(arguments, nbytes) * (1 if job.is_called_once or job.case.definition else 2)
    if needed <= (free := runtime.free_bytes()) and job.cutting is Cutting.IF_TOO_LARGE:
        return make_reference
    refusal = f"judging it needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
    stored = sum(spec.span * spec.dtype.itemsize for spec in arguments.tensors())
    if job.edge is not None or job.case.expected or SPLIT_COPIES * max(stored, nbytes) > free:
        raise TooLarge(refusal)

    def in_pieces(operator: Operator, inputs: Inputs) -> Reference:
        runs_whole = job.cutting is not Cutting.BASELINE_TOO
        if (reference := split_reference(operator, inputs, runs_whole=runs_whole)) is not None:
            return reference
        uncut = f"{refusal}; it cannot be cut into independent pieces"
        if not (spare := runtime.spare_host_bytes() * runs_whole):
            raise TooLarge(uncut)
        if (on_host := _bytes_needed(arguments, nbytes)) > spare:
            raise TooLarge(f"{uncut}, and it would need {on_host / 1e9:,.1f} GB of the host's {spare / 1e9:,.1f} GB")
        try:
            return host_reference(operator, inputs)
        except Unjudgeable as error:
            raise TooLarge(f"{uncut}, and {error}") from error

    return in_pieces


def _bytes_needed(arguments: Arguments, nbytes: int) -> float:
    """For one reference and one call. `nbytes` may say that the output is larger than the inputs."""
    stored = sum(spec.span * spec.dtype.itemsize for spec in arguments.tensors())
    widened = sum(spec.span * (8 if spec.dtype.is_float else spec.dtype.itemsize) for spec in arguments.tensors())
    return (NARROW_COPIES + WIDE_COPIES * widened / max(stored, 1)) * max(stored, nbytes)


def _overflows(reference: Reference) -> bool:
    """An infinity that the oracle gives too is meant, and is left alone."""
    for target in (*reference.outputs.values(), *reference.written.values()):
        if target.bound is not None and target.oracle.numel() and not target.oracle.is_complex():
            largest = max(map(abs, torch.stack(target.oracle.aminmax()).tolist()))
            if torch.finfo(target.bound.dtype).max < largest < math.inf:
                return True
    return False
