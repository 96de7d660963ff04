"""The correctness check: calls a kernel, and holds what each call did against the reference."""

from collections.abc import Callable

import torch

from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.candidate.interface import BoundKernel
from opgauge.judge.checks.checker import Checker, Wrong
from opgauge.judge.checks.randomness import check_distribution
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.reference.reference import Effects, Reference, make_reference, output_label
from opgauge.ops.operator import Operator
from opgauge.records.job import Phase
from opgauge.runtimes.runtime import POISON_BYTES

_LATE_WORK = {"stream": "another stream, which the caller's does not wait for", "thread": "another thread"}


class CorrectnessCheck:
    """The checked calls of one job. Each method raises Wrong at the first failure."""

    def __init__(self, kernel: BoundKernel, operator: Operator, progress: Progress) -> None:
        # What is worth saying of a pass, by kind.
        self.warnings: dict[str, str] = {}
        # The operator that the kernel handed its work to, if it did.
        self.delegated_to: str | None = None
        # The host's time in each watched call.
        self.call_times: list[float] = []
        self._kernel, self._operator, self._progress = kernel, operator, progress

    def call(self, inputs: Inputs, *, after: Effects | None = None) -> Effects:
        """Calls the kernel under watch, on a guarded copy of the inputs; `after` an earlier call, at its addresses."""
        with self._progress.during(Phase.COMPARE):
            call = inputs.guarded_copy(reusing=after.call if after else None)
        with self._progress.during(Phase.KERNEL):
            seen = self._kernel.call(call, POISON_BYTES[after is not None])
        self.call_times.append(seen.seconds)
        self.delegated_to = self.delegated_to or seen.delegated_to
        if seen.late_work:
            where = _LATE_WORK[seen.late_work]
            raise Wrong("hidden_work", f"its results changed after it returned: it left work running on {where}")
        if seen.overran:
            raise Wrong("out_of_bounds", "memory beside a tensor that the kernel allocated was written")
        return Effects.of(call, seen.returned)

    def compare(self, reference: Reference, effects: Effects, *, earlier: Effects | None = None) -> None:
        checker = Checker(reference)
        with self._progress.during(Phase.COMPARE), torch.no_grad():
            checker.check(effects, earlier=earlier)
        self.warnings = checker.warnings | self.warnings

    def compare_draws(self, reference: Reference) -> None:
        """For a random operator, which has no single right answer."""

        def draw(run: Callable[[Call], object]) -> list[torch.Tensor]:
            self._progress.heartbeat()
            call = reference.inputs.copy()
            outputs = Effects.of(call, run(call)).outputs
            return [outputs[position] for position in reference.defined_outputs]

        labels = [output_label(position, len(reference.baseline.outputs)) for position in reference.defined_outputs]
        with self._progress.during(Phase.KERNEL):
            check_distribution(
                lambda: draw(self._kernel.call_unwatched),
                lambda: draw(lambda call: call.run(self._operator.baseline)),
                labels,
            )

    def second_call(self, inputs: Inputs, first: Effects) -> None:
        """New values at the same addresses, so that an answer kept from the first call is wrong."""
        with self._progress.during(Phase.COMPARE):
            reference = make_reference(self._operator, inputs.redrawn())
        effects = self.call(reference.inputs, after=first)
        try:
            self.compare(reference, effects, earlier=first)
        except Wrong as wrong:
            positions = reference.outputs if wrong.check == "values" else {}
            pairs = [(effects.outputs[at], first.outputs[at]) for at in positions]
            if pairs and all(now.numel() > 1 and same_values(now, then) for now, then in pairs):
                message = f"with new inputs it repeats its first answer, so {wrong}"
                raise Wrong("caching", message, wrong.worst) from None
            raise

    def compare_timed_call(self, inputs: Inputs, effects: Effects) -> None:
        with self._progress.during(Phase.COMPARE):
            reference = make_reference(self._operator, inputs)
        try:
            self.compare(reference, effects)
        except Wrong as wrong:
            raise Wrong("caching", f"its first calls were right, but in a timed call {wrong}", wrong.worst) from None
