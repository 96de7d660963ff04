"""Judges single generated calls, and remembers what came of each."""

from msgspec import structs

from opgauge.judge.blame import blame
from opgauge.judge.candidate.interface import Candidate, KernelError
from opgauge.judge.checks import Wrong
from opgauge.judge.checks.correctness import CorrectnessCheck
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.reference.fairness import fair_reference, largest_output
from opgauge.judge.search.draft import Draft
from opgauge.judge.search.priming import prime
from opgauge.ops import find_operator
from opgauge.records.arguments import Arguments
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import MOST_CRASHES, Job, Phase
from opgauge.records.result import Outcome
from opgauge.runtimes.runtime import POISON_BYTES, Runtime


class Exhausted(Exception):
    """The batch has cost as many workers as it may, so it must end with what it has found."""


class Prober:
    """Runs the baseline and the kernel on generated calls.

    A call may take the worker down. The supervisor then starts the batch again in a fresh worker, with that call
    among the job's `crashes`. The search is seeded, so it takes the same path, and now knows that call's outcome.
    """

    def __init__(self, job: Job, candidate: Candidate, runtime: Runtime, progress: Progress) -> None:
        self._op, self._seed = job.case.op, job.settings.seed
        self._job, self._candidate, self._runtime, self._progress = job, candidate, runtime, progress
        self._crashes = dict(job.search.crashes if job.search else ())
        self._crashes_left = MOST_CRASHES
        self._outcomes: dict[str, Outcome | None] = {}
        # Whether the latest fair call drew random numbers, which only the baseline shows.
        self.was_random = False
        self._outputs: dict[str, int | None] = {}

    def accepts(self, arguments: Arguments) -> int | None:
        """Runs the baseline alone. Gives the elements in its largest output, or None if it refuses the call."""
        if (text := str(arguments)) not in self._outputs:
            if text in self._crashes and self._crashes[text].status == "skipped":
                self._outputs[text] = None
            else:
                self._progress.announce(text)
                with self._progress.during(Phase.REFERENCE):
                    self._outputs[text] = largest_output(self._op, arguments, self._runtime)
        return self._outputs[text]

    def declines(self, arguments: Arguments) -> bool:
        """Runs the kernel alone. Anything else that it does is for a judged call to find."""
        if (text := str(arguments)) in self._crashes:
            return False
        self._progress.announce(text)
        with self._progress.during(Phase.REFERENCE):
            operator = find_operator(self._op, arguments, self._runtime.name)
            call = Inputs(operator, 0, self._runtime.device).guarded_copy()
        with self._progress.during(Phase.KERNEL):
            try:
                self._candidate.bind(operator).call(call, POISON_BYTES[0])
            except KernelError as error:
                if not self._runtime.is_usable():
                    raise
                return error.kind == "declined"
        return False

    def is_new(self, draft: Draft) -> bool:
        return str(draft.arguments()) not in self._outcomes

    def outcome(self, draft: Draft | None) -> Outcome | None:
        """The kernel's outcome, or None if the call is no fair test."""
        if draft is None:
            return None
        if (text := str(arguments := draft.arguments())) not in self._outcomes:
            if self._crashes_left <= 0:
                raise Exhausted
            outcome = self._replayed(text) if text in self._crashes else self._judged(arguments, text)
            self._outcomes[text] = None if outcome is None or outcome.status == "skipped" else outcome
        return self._outcomes[text]

    def _replayed(self, text: str) -> Outcome:
        outcome = self._crashes[text]
        # Each try at shrinking a call that hangs would cost another timeout.
        self._crashes_left -= MOST_CRASHES if outcome.status == "timeout" else 1
        return outcome

    def _judged(self, arguments: Arguments, text: str) -> Outcome | None:
        self._progress.announce(text)
        with self._progress.during(Phase.REFERENCE):
            try:
                reference = fair_reference(self._op, arguments, self._seed, self._runtime, is_quick=True)
            except Unjudgeable:
                return None
        self.was_random = reference.is_random
        check = None
        try:
            prime(self._job, arguments, reference.operator, self._candidate, self._runtime, self._progress)
            kernel = self._candidate.bind(reference.operator)
            check = CorrectnessCheck(self._job, kernel, reference.operator, self._progress)
            effects = check.call(reference.inputs)
            try:
                check.compare(reference, effects)
            except Wrong as wrong:
                if wrong.worst is None or reference.inputs.are_sensitive:
                    raise
                with self._progress.during(Phase.COMPARE):
                    reference = fair_reference(self._op, arguments, self._seed, self._runtime)
                check.compare(reference, effects)
            check.compare_draws(reference)
            return check.outcome()
        except Exception as error:
            outcome, cause = blame(error, self._progress.phase, self._runtime)
            if cause is not None:
                # It may have harmed the worker, so this attempt ends.
                raise
            return structs.replace(outcome, stock_share=check.stock_share, variant=check.variant) if check else outcome
