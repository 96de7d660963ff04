"""The second-opinion check: a case is skipped if another implementation is far from the oracle.

The two then read the specification differently, and a kernel that sides with either one should not be called wrong.
"""

from collections.abc import Collection

from torch import Tensor

from opgauge.judge.accuracy.compare import Target
from opgauge.judge.reference.reference import Effects, Reference, far_elements
from opgauge.records.errors import Unjudgeable


def check_second_opinion(reference: Reference, *, settled: Collection[int] = ()) -> None:
    """`settled` are the positions of the outputs for which a test file has confirmed the oracle."""
    operator, disputable = reference.operator, reference.outputs.keys() - set(settled)
    if operator.second_opinion is None or not disputable:
        return
    name, function = operator.second_opinion
    call = reference.inputs.copy()
    try:
        outputs = Effects.of(call, call.run(function)).comparable(operator)
    except NotImplementedError:
        return
    except Exception as error:
        # The oracle checks little, so it may answer a derived call that is invalid. A recorded one is taken on trust.
        if reference.inputs.variation.is_edge:
            raise Unjudgeable(f"{name} refuses it: {error}") from error
        return
    for position in sorted(disputable):
        if difference := _difference(outputs[position], reference.outputs[position]):
            label = reference.outputs[position].label
            raise Unjudgeable(f"{name} and the oracle disagree on {label}, so neither can judge a kernel: {difference}")


def _difference(other: Tensor, target: Target) -> str | None:
    if other.shape != target.oracle.shape:
        return f"its shape is {list(other.shape)} against the oracle's {list(target.oracle.shape)}"
    other = other.to(target.oracle.device)
    far = far_elements(other, target).flatten().nonzero()
    if not len(far):
        return None
    theirs, ours = (float(each.flatten()[int(far[0])]) for each in (other, target.oracle))
    example = f"{theirs:.6g} against the oracle's {ours:.6g}"
    return f"{len(far):,} of {other.numel():,} elements are far apart, such as {example}"
