"""This module judges a case in the host's memory, if it is too large for its device's and cannot be cut.

The whole case is then one piece. Its oracle and its comparison run on the host, but its baseline still runs on the
device, since the host's may have other dtypes and other errors.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from opgauge.judge.inputs.inputs import Inputs, real_arguments
from opgauge.judge.inputs.layout import owner_of, view_like
from opgauge.judge.reference.pieces import Piece, SplitReference, has_one_answer, without_memory
from opgauge.judge.reference.reference import Effects, observe_baseline
from opgauge.ops.operator import Operator
from opgauge.records.errors import Unjudgeable

# The oracle is asked about every timed call, and a host does about this much in float64 in ten seconds.
MOST_FLOPS = 1e12


@dataclass(frozen=True)
class _OnHost:
    """The way to make a case into one piece on the host. `outputs` and `changing` are positions."""

    outputs: frozenset[int]
    changing: frozenset[int]

    def pieces(self, inputs: Inputs) -> Iterator[Piece]:
        operator, device = inputs.operator, inputs.originals[0].storage.device

        def baseline(*positional: Any, **keyword: Any) -> list[Any]:
            tensors = [each for each in tree_leaves((positional, keyword)) if isinstance(each, torch.Tensor)]
            return _run_on(device, operator, tensors, self.changing)

        yield Piece(inputs.on_host(replace(operator, baseline=baseline)), dict.fromkeys(self.outputs, 0))


def host_reference(operator: Operator, inputs: Inputs) -> SplitReference:
    """Raises Unjudgeable, with the reason, if the host cannot take the case."""
    if operator.fallback is not None or not inputs.originals or inputs.generator is not None:
        raise Unjudgeable("its reference cannot be moved to the host")
    if operator.chain is not None and operator.chain.weight_bytes:
        raise Unjudgeable("its weights cannot be moved to the host")
    observed = observe_baseline(operator, inputs)
    cost = operator.cost(
        operator.bind(observed.baseline.call.positional, observed.baseline.call.keyword), observed.baseline.outputs
    )
    if operator.rule.is_convolution or cost.matrix_flops > MOST_FLOPS:
        raise Unjudgeable("its oracle would take too long on the host")
    if observed.is_random or operator.changes_only_metadata or operator.rule.canonical is not None:
        raise Unjudgeable("its results do not each have one right value")
    reference = without_memory(observed, _OnHost(frozenset(observed.defined_outputs), observed.changing))
    del observed
    _, whole = next(reference.pieces())
    targets = (*whole.outputs.values(), *whole.written.values())
    if not (has_one_answer(whole) and all(each.oracle.device.type == "cpu" for each in targets)):
        raise Unjudgeable("its oracle does not give all of its results on the host")
    return reference


def _run_on(
    device: torch.device, operator: Operator, tensors: list[torch.Tensor], changing: frozenset[int]
) -> list[Any]:
    """Runs the baseline on the device, and leaves the host's tensors as a call on them would."""
    # A dithered run must not take these copies for steps of the reference.
    with _disable_current_modes():
        memories = [each.new_empty(0).set_(each.untyped_storage()) for each in tensors]
        moved = [each.to(device, copy=True) for each in memories]
        arguments = real_arguments(operator.arguments, list(map(view_like, moved, tensors)), device, None)
    returned = operator.baseline(*arguments.positional, **arguments.keyword)

    def back(output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        at = owner_of(output, moved)
        return output.to("cpu", copy=True) if at is None else view_like(memories[at], output)

    with _disable_current_modes():
        for position in changing:
            memories[position].copy_(moved[position])
        return [back(each) for each in Effects.leaves(returned)]
