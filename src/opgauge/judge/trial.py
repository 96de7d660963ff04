"""The life of one job, as a list of phases."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import structs

from opgauge.definitions.operators import Defined, DefinedCase
from opgauge.judge.accuracy.compare import largest_errors
from opgauge.judge.blame import blame
from opgauge.judge.candidate.interface import BoundKernel, Candidate
from opgauge.judge.checks.correctness import CorrectnessCheck
from opgauge.judge.definitions import Definitions
from opgauge.judge.progress import Progress
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.judge.reference.setup import reference_for
from opgauge.judge.search.batch import Batch
from opgauge.judge.search.priming import prime
from opgauge.judge.search.probe import Prober
from opgauge.judge.timing.batched_calls import checked_calls
from opgauge.judge.timing.calls import CheckedCalls, UncheckedCalls
from opgauge.judge.timing.measurement import CannotReplay, Measurement
from opgauge.ops.defined import defining
from opgauge.records.argument_text import parse_arguments
from opgauge.records.errors import NotApplicable, Unjudgeable, UnmetNeed
from opgauge.records.job import Cause, Job, Phase
from opgauge.records.result import Outcome, Timing
from opgauge.runtimes.runtime import Runtime

_Ending = TypeVar("_Ending")


class Trial:
    """One attempt at a job. It has two halves, `check` and `time`, since a worker that shares its device checks many
    jobs before it takes the device alone to time them. Neither raises: whatever happens becomes an outcome.
    """

    def __init__(
        self,
        job: Job,
        candidate: Candidate,
        runtime: Runtime,
        progress: Progress,
        definitions: Definitions | None = None,
    ) -> None:
        # Set if the worker may be harmed, or if another attempt may end otherwise.
        self.cause: Cause | None = None
        # Whether it ended in KeyboardInterrupt, which outside a worker is the user's own.
        self.was_interrupted = False
        # The device's memory that it keeps while it waits to be timed.
        self.held_bytes = 0
        self._job, self._candidate, self._runtime, self._progress = job, candidate, runtime, progress
        self._definitions = definitions or Definitions(runtime)
        self._load_s = 0.0
        self._largest_errors: tuple[float, float] | None = None
        self._correctness: CorrectnessCheck | None = None
        self._waiting: tuple[CorrectnessCheck, Measurement, CheckedCalls | None] | None = None

    def judge(self) -> Outcome:
        return self.check() or self.time()

    def check(self) -> Outcome | None:
        """None if the kernel has passed so far, and `time` is to give the outcome."""
        return self._guarded(self._check)

    def time(self) -> Outcome:
        return self._guarded(self._time)

    def _check(self) -> Outcome | None:
        if (definition := self._job.case.definition) is None:
            return self._check_with(None, None)
        # A definition is loaded before any of the kernel's code runs.
        with self._progress.during(Phase.REFERENCE):
            defined = self._definitions.get(definition)
            case = defined.case(self._job.case)
        with defining(self._job.case.op, case.derived):
            return self._check_with(defined, case)

    def _check_with(self, defined: Defined | None, case: DefinedCase | None) -> Outcome | None:
        # 1. Build or import the kernel.
        self._load(defined)
        if self._job.search is not None:
            # A batch of the search goes through steps 2 and 3 for each of its generated calls.
            return self._search()
        # 2. Draw the inputs, and run the baseline and the oracle on them.
        reference, kernel = self._set_up(case)
        # 3. Call the kernel, and compare.
        check = self._correctness = CorrectnessCheck(self._job, kernel, reference.operator, self._progress)
        first = check.call(reference.inputs)
        self._note_errors(reference, first)
        check.compare(reference, first)
        check.compare_draws(reference)
        check.note_weak_dependence(reference)
        # 4. Call it again on new values, which catches a cached answer.
        if not self._job.is_called_once:
            check.second_call(reference.inputs, first)
        if not self._job.settings.timing or self._job.edge is not None or check.delegation:
            return check.outcome()
        if self._runtime.replays and reference.changes_layouts:
            check.warnings["graph"] = (
                "it is not timed, since a CUDA graph cannot replay a change to an argument's shape"
            )
            return check.outcome()
        # 5. Keep only the inputs, and wait for the device.
        with self._progress.during(Phase.COMPARE):
            checked = None
            # A peer is not suspected of tricks, but it may well replay wrongly.
            if not self._job.kernel.is_peer or self._runtime.replays:
                examine, tolerance = check.compare_timed_call, self._job.settings.tolerance
                checked = checked_calls(reference, first, examine, tolerance, self._runtime)
            measurement = Measurement(reference, kernel.sampler(), self._runtime, checked or UncheckedCalls(reference))
        self._waiting = check, measurement, checked
        self.held_bytes = sum(each.storage.nbytes for each in reference.inputs.originals)
        return None

    def _time(self) -> Outcome:
        assert self._waiting is not None
        (check, measurement, checked), self._waiting = self._waiting, None
        # 6. Time the floor, then the kernel and the baseline in turns. A user's kernel is checked in every call.
        try:
            with self._progress.during(Phase.TIMING):
                timing = measurement.take(self._progress.heartbeat, self._job.case)
        except CannotReplay as error:
            check.warnings["graph"], self.cause = f"it is not timed, since {error}", Cause.CAPTURE_FAILED
            return check.outcome()
        check.warnings |= measurement.warnings
        timing = structs.replace(timing, compile_s=self._compile_s(check, timing))
        if measurement.caveat:
            check.warnings["timing"] = measurement.caveat
        # 7. Watch one more call, since a timed call cannot be watched and the kernel may have changed its ways.
        if checked is not None:
            check.call(checked.unseen_inputs())
            measurement.check_believable(timing)
        return check.outcome(timing)

    def _guarded(self, half: Callable[[], _Ending]) -> _Ending | Outcome:
        ending: _Ending | Outcome
        try:
            with self._candidate.patch_check(self._job.case.op):
                ending = half()
        except BaseException as error:
            self.was_interrupted = isinstance(error, KeyboardInterrupt) or getattr(error, "kind", None) == "interrupt"
            ending, self.cause = blame(error, self._progress.phase, self._runtime)
        if isinstance(ending, Outcome) and self._correctness is not None:
            share, variant = self._correctness.stock_share, self._correctness.variant
            return structs.replace(ending, largest_errors=self._largest_errors, stock_share=share, variant=variant)
        return ending

    def _load(self, defined: Defined | None) -> None:
        kernel = self._job.kernel
        phase = Phase.REFERENCE if kernel.is_peer else Phase.BUILDING if kernel.runs_a_compiler else Phase.IMPORT
        with self._progress.during(phase):
            self._load_s = self._candidate.load(defined)
            try:
                self._candidate.require(self._job.case.op)
            except UnmetNeed:
                raise
            except Unjudgeable as error:
                raise error if self._job.edge is None else NotApplicable(str(error)) from None

    def _set_up(self, case: DefinedCase | None) -> tuple[Reference, BoundKernel]:
        with self._progress.during(Phase.REFERENCE):
            reference, args = reference_for(self._job, self._runtime, case)
            kernel = self._candidate.bind(reference.operator)
        if self._job.edge is not None:
            self._progress.announce(args)
        if self._job.is_generated_call:
            prime(self._job, parse_arguments(args), reference.operator, self._candidate, self._runtime, self._progress)
        return reference, kernel

    def _search(self) -> Outcome:
        # The kernel has loaded, so a batch that ends before its first call must not count as a failure to load.
        with self._progress.during(Phase.REFERENCE):
            prober = Prober(self._job, self._candidate, self._runtime, self._progress)
        outcome, args = Batch(self._job, self._runtime, prober).judge()
        self._progress.announce(args or self._job.case.args)
        return outcome

    def _note_errors(self, reference: Reference, effects: Effects) -> None:
        """Before any check can fail, since BackendBench's files give the errors of wrong kernels too."""
        if not self._job.settings.errors:
            return
        # Outputs that cannot be compared are for the checks to name.
        uncomparable = (ValueError, IndexError, AttributeError, TypeError, RuntimeError)
        with self._progress.during(Phase.COMPARE), suppress(*uncomparable):
            outputs = effects.comparable(reference.operator)
            errors = [largest_errors(outputs[at], target.oracle) for at, target in reference.outputs.items()]
            absolute, relative = map(max, zip(*errors, strict=True))
            self._largest_errors = absolute, relative

    def _compile_s(self, check: CorrectnessCheck, timing: Timing) -> float:
        """What loading and the first call took, beyond a usual call."""
        first_s, *later = check.call_times
        usual_s = later[0] if later else timing.kernel_host_s or timing.kernel_s
        return round(max(self._load_s + first_s - usual_s, 0.0), 6)
