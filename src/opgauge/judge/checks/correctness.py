"""The correctness check: calls a kernel, and holds what each call did against the reference."""

from collections.abc import Callable
from dataclasses import replace

import torch
from msgspec import structs

from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.candidate.interface import BoundKernel, KernelError, StockWork
from opgauge.judge.checks.chains import weak_dependence
from opgauge.judge.checks.checker import Checker, Wrong, draw_statistics
from opgauge.judge.checks.probes import Probing
from opgauge.judge.checks.randomness import check_distribution, check_generator
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.reference.fairness import with_coherence
from opgauge.judge.reference.pieces import Piece, SplitReference
from opgauge.judge.reference.reference import Effects, Reference, make_reference
from opgauge.ops.operator import Operator
from opgauge.records.job import Job, Phase
from opgauge.records.result import Outcome, Timing
from opgauge.runtimes.runtime import POISON_BYTES

# With `own_kernels`, a kernel is delegated if this share of its work ran in stock operators.
DELEGATED_SHARE = 0.5

_LATE_WORK = {"stream": "another stream, which the caller's does not wait for", "thread": "another thread"}


class CorrectnessCheck:
    """The checked calls of one job. Each method raises Wrong at the first failure."""

    def __init__(self, job: Job, kernel: BoundKernel, operator: Operator, progress: Progress) -> None:
        # What is worth saying of a pass, by kind.
        self.warnings: dict[str, str] = {}
        # The operator that the kernel handed its work to, if it did.
        self.delegated_to: str | None = None
        # The most work that it gave to PyTorch's stock operators in any watched call.
        self.stock_work: StockWork | None = None
        # The host's time in each watched call.
        self.call_times: list[float] = []
        self._kernel, self._operator, self._progress = kernel, operator, progress
        self._job, self._tolerance = job, job.settings.tolerance
        # The labels of the tensors that have passed their probes.
        self._probed: set[str] = set()
        self._split: SplitReference | None = None

    @property
    def stock_share(self) -> float | None:
        return self.stock_work.share if self.stock_work else None

    @property
    def variant(self) -> str | None:
        return self._kernel.variant

    @property
    def delegation(self) -> str | None:
        """Says how the kernel has handed its work to PyTorch, if it has."""
        if self.delegated_to is not None and not self._job.kernel.is_peer:
            replaced = "reference" if self._operator.chain else "operator"
            return f"the kernel calls {self.delegated_to}, the {replaced} that it replaces"
        if not self._job.settings.own_kernels or (work := self.stock_work) is None:
            return None
        # A derived case may be so small that a last step in PyTorch is most of its work, or leave nothing to change.
        if not (work.share >= DELEGATED_SHARE if self._job.edge is None else work.is_fallback):
            return None
        return (
            f"{work.share:.0%} of its work ran in PyTorch's stock operators, and not in a kernel of its own: "
            + ", ".join(work.operators[:8])
        )

    def outcome(self, timing: Timing | None = None) -> Outcome:
        """For a kernel that has failed no check."""
        if message := self.delegation:
            return Outcome(status="delegated", message=message, stock_share=self.stock_share)
        return Outcome(status="passed", warnings=self.warnings, timing=timing, stock_share=self.stock_share)

    def call(self, inputs: Inputs, *, after: Effects | None = None) -> Effects:
        """Calls the kernel under watch, on a guarded copy of the inputs; `after` an earlier call, at its addresses."""
        with self._progress.during(Phase.COMPARE):
            call = inputs.guarded_copy(reusing=after.call if after else None)
        with self._progress.during(Phase.KERNEL):
            try:
                seen = self._kernel.call(call, POISON_BYTES[after is not None])
            except KernelError as error:
                self._note_stock_work(error.stock_work)
                raise
        self._note_stock_work(seen.stock_work)
        self.call_times.append(seen.seconds)
        self.delegated_to = self.delegated_to or seen.delegated_to
        if seen.late_work:
            where = _LATE_WORK[seen.late_work]
            raise Wrong("hidden_work", f"its results changed after it returned: it left work running on {where}")
        if seen.left_running:
            raise Wrong("hidden_work", f"call after call, it leaves work running on {_LATE_WORK[seen.left_running]}")
        if seen.overran:
            raise Wrong("out_of_bounds", "memory beside a tensor that the kernel allocated was written")
        return Effects.of(call, seen.returned)

    def _note_stock_work(self, work: StockWork | None) -> None:
        if work is not None and (self.stock_work is None or work.share > self.stock_work.share):
            self.stock_work = work

    def compare(self, reference: Reference, effects: Effects, *, earlier: Effects | None = None) -> None:
        # Repeated values repeat their errors, which then do not average out.
        reference = with_coherence(reference) if self._job.edge == "broadcast" else reference
        checker = Checker(reference, tolerance=self._tolerance)
        with self._progress.during(Phase.COMPARE), torch.no_grad():
            checker.check(effects, earlier=earlier)
            self._compare_pieces(reference, effects)
        for label in checker.to_probe:
            if label not in self._probed:
                self._probe(reference, checker, label)
        self.warnings = checker.warnings | self.warnings

    def _compare_pieces(self, reference: Reference, effects: Effects) -> None:
        """Checks the values of a case that is judged in pieces. For any other it does nothing."""
        if not isinstance(reference, SplitReference):
            return
        self._split = self._split or reference
        for piece, own in reference.pieces():
            self._progress.heartbeat()
            checker = Checker(own, tolerance=self._tolerance)
            try:
                checker.check(piece.effects(effects, own))
            except Wrong as wrong:
                raise _in_the_whole(wrong, piece, own) from None
            self.warnings = checker.warnings | self.warnings
            del piece, own, checker

    def _reference_for(self, inputs: Inputs) -> Reference:
        return make_reference(self._operator, inputs) if self._split is None else replace(self._split, inputs=inputs)

    def _probe(self, reference: Reference, checker: Checker, label: str) -> None:
        probing = Probing(
            reference=reference, label=label, tolerance=self._tolerance, call_kernel=self.call, progress=self._progress
        )
        try:
            self.warnings = probing.run() | self.warnings
        except Wrong as wrong:
            is_inexact = wrong.check in ("values", "mutation")
            if not (is_inexact and checker.accept_under_tolerance(label, checker.to_probe[label])):
                raise
        else:
            self._probed.add(label)

    def compare_draws(self, reference: Reference) -> None:
        """For a random operator, which has no single right answer. For any other it does nothing."""
        if not reference.is_random:
            return
        untouched, count = reference.inputs.copy(), len(reference.baseline.outputs)
        arguments = self._operator.bind(untouched.positional, untouched.keyword)

        def draw(run: Callable[[Call], object]) -> dict[str, torch.Tensor]:
            self._progress.heartbeat()
            call = reference.inputs.copy()
            outputs = Effects.of(call, run(call)).outputs
            labelled = {self._operator.output_label(at, count): outputs[at] for at in reference.defined_outputs}
            return labelled | draw_statistics(self._operator.rule, arguments, outputs)

        with self._progress.during(Phase.KERNEL):
            if reference.inputs.generator is not None:
                check_generator(lambda: draw(self._kernel.call_unwatched), reference.inputs.generator)
            check_distribution(
                lambda: draw(self._kernel.call_unwatched),
                lambda: draw(lambda call: call.run(self._operator.baseline)),
                is_chain=self._operator.chain is not None,
            )

    def note_weak_dependence(self, reference: Reference) -> None:
        """For a definition's own case, whose author may not know."""
        if self._operator.chain is not None and self._job.edge is None and not self._operator.is_backward:
            with self._progress.during(Phase.COMPARE):
                if warning := weak_dependence(reference):
                    self.warnings["constant"] = warning

    def second_call(self, inputs: Inputs, first: Effects) -> None:
        """New values at the same addresses, so that an answer kept from the first call is wrong."""
        with self._progress.during(Phase.COMPARE):
            reference = self._reference_for(inputs.redrawn())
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
        """It starts no phase of its own, since that would give up the device in the middle of a measurement."""
        self._progress.heartbeat()
        checker = Checker(reference := self._reference_for(inputs), tolerance=self._tolerance)
        with torch.no_grad():
            checker.check(effects)
            self._compare_pieces(reference, effects)
        self.warnings = checker.warnings | self.warnings


def _in_the_whole(wrong: Wrong, piece: Piece, reference: Reference) -> Wrong:
    """The failure of a piece, with its worst element's index in the whole output."""
    if piece.length is None:
        return wrong
    message, worst = f"in the slices from {piece.start} to {piece.start + piece.length - 1}, {wrong}", wrong.worst
    dims = {target.label: piece.dims[position] for position, target in reference.outputs.items()}
    dims |= {target.label: piece.dim for target in reference.written.values()}
    if worst is not None and worst.tensor in dims:
        index = tuple(at + piece.start * (dim == dims[worst.tensor]) for dim, at in enumerate(worst.index))
        message = message.replace(f"index {list(worst.index)}", f"index {list(index)}")
        worst = structs.replace(worst, index=index)
    return Wrong(wrong.check, message, worst)
