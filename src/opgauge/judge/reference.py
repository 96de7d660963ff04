"""What a right kernel does on a case: the baseline's behaviour, and the oracle's values."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from opgauge.judge.bound import Bound, typical_size
from opgauge.judge.compare import Target, same_bits
from opgauge.judge.inputs import Call, Inputs
from opgauge.model.errors import Unjudgeable
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy

# Well above the errors of half precision, and well below those of a misread attribute.
ROUGHLY = 0.05

_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Effects:
    """What one call left behind: its outputs, and its own copy of the arguments."""

    call: Call
    outputs: list[Any]

    @classmethod
    def of(cls, call: Call, returned: Any) -> "Effects":
        values = returned if isinstance(returned, tuple | list) else [returned]
        outputs = [
            torch.tensor(value, dtype=_SCALAR_DTYPES[type(value)]) if type(value) in _SCALAR_DTYPES else value
            for value in values
        ]
        return cls(call, outputs)


@dataclass(frozen=True)
class Reference:
    operator: Operator
    inputs: Inputs
    baseline: Effects
    # By position among the outputs, and among the inputs. An input that is not here must not change.
    outputs: dict[int, Target]
    written: dict[int, Target]

    @property
    def defined_outputs(self) -> dict[int, torch.Tensor]:
        return {position: each for position, each in enumerate(self.baseline.outputs) if each is not None}


def output_label(position: int, count: int) -> str:
    return "the output" if count == 1 else f"output {position}"


def make_reference(operator: Operator, inputs: Inputs) -> Reference:
    if operator.fallback is None:
        return _reference(operator, inputs)
    with suppress(Unjudgeable):
        reference = _reference(operator, inputs)
        if all(_is_roughly(reference.baseline.outputs[i], target) for i, target in reference.outputs.items()):
            return reference
    return _reference(operator.fallback, inputs)


def _is_roughly(baseline: torch.Tensor, target: Target) -> bool:
    """An imprecise baseline loosens the bound. One that computes something else would void it."""
    wanted = target.oracle.to(baseline.dtype).double()
    close = torch.isclose(baseline.double(), wanted, ROUGHLY, ROUGHLY * typical_size(wanted), equal_nan=True)
    return bool(close.all())


def _reference(operator: Operator, inputs: Inputs) -> Reference:
    baseline = _effects("the baseline", operator.baseline, inputs.copy())
    for output in baseline.outputs:
        if output is not None and not (isinstance(output, torch.Tensor) and output.layout is torch.strided):
            raise Unjudgeable("the baseline returns something other than dense tensors")
    accuracy = operator.rule.accuracy
    if accuracy is Accuracy.METADATA:
        return Reference(operator, inputs, baseline, {}, {})

    oracle = _effects("the float64 oracle", operator.oracle, inputs.wide_copy())
    magnitudes = _magnitudes(operator, inputs) if accuracy is Accuracy.SUM else None
    terms = operator.rule.terms(inputs.named) if operator.rule.terms else _likely_terms(baseline)

    def target(label: str, like: torch.Tensor, wide: torch.Tensor, magnitude: torch.Tensor | None) -> Target:
        if wide.shape != like.shape:
            raise Unjudgeable(f"the baseline and the float64 oracle differ in the shape of {label}")
        if accuracy is Accuracy.EXACT or not (like.is_floating_point() or like.is_complex()):
            return Target(label, wide, None)
        return Target(label, wide, Bound(like.dtype, typical_size(wide), terms, magnitude))

    count = len(baseline.outputs)
    outputs = {
        i: target(output_label(i, count), like, oracle.outputs[i], magnitudes.outputs[i] if magnitudes else None)
        for i, like in enumerate(baseline.outputs)
        if like is not None and oracle.outputs[i] is not None
    }
    # Watching finds the writes that a schema leaves out, such as batch norm's running statistics.
    written = {
        i: target(
            f"argument `{each.label}`",
            baseline.call.tensors[i],
            oracle.call.tensors[i],
            magnitudes.call.tensors[i] if magnitudes else None,
        )
        for i, each in enumerate(inputs.originals)
        if each.parameter in operator.writes or not same_bits(each.storage, baseline.call.storages[i])
    }
    return Reference(operator, inputs, baseline, outputs, written)


def _effects(party: str, function: Any, call: Call) -> Effects:
    try:
        return Effects.of(call, call.run(function))
    except Exception as error:
        raise Unjudgeable(f"{party} raised {type(error).__name__}: {error}") from error


def _magnitudes(operator: Operator, inputs: Inputs) -> Effects:
    call = inputs.wide_copy()
    for storage in call.storages:
        if storage.is_floating_point() or storage.is_complex():
            storage.copy_(storage.abs())
    call.keyword.update({name: abs(call.keyword[name]) for name in ("alpha", "beta") if name in call.keyword})
    effects = _effects("the float64 oracle", operator.oracle, call)
    real_tensors = Call([], {}, [tensor.real for tensor in call.tensors], [])
    return Effects(real_tensors, [None if output is None else output.real for output in effects.outputs])


def _likely_terms(baseline: Effects) -> int:
    """A reduction's length is a dimension of an input, or what the largest input shrinks by."""
    inputs = baseline.call.tensors
    longest = max((size for tensor in inputs for size in tensor.shape), default=1)
    largest = max((tensor.numel() for tensor in inputs), default=1)
    smallest = min((each.numel() for each in baseline.outputs if each is not None and each.numel()), default=1)
    return max(longest, largest // smallest, 1)
