"""Judges one job, phase by phase."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import TypeVar

import torch
from msgspec import structs

from opgauge.judge.accuracy.compare import largest_errors
from opgauge.judge.candidate.backend_flags import switches_of
from opgauge.judge.candidate.patch_check import PatchCheck
from opgauge.judge.checks import Wrong
from opgauge.judge.checks.correctness import CorrectnessCheck
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.judge.reference.setup import TooLarge, reference_for
from opgauge.judge.timing.sampling import Bench
from opgauge.kernels.loaders.cpp import BuildError
from opgauge.kernels.loaders.python import callable_as, load_kernel
from opgauge.records.errors import NotApplicable, Unjudgeable
from opgauge.records.job import LOADING, Cause, Job, Kernel, Phase
from opgauge.records.kernel_files import is_compiled
from opgauge.records.result import Outcome, Timing
from opgauge.records.text import ends_of
from opgauge.runtimes.runtime import POISON_BYTES, Runtime

MESSAGE_CHARACTERS = 2000

_Ending = TypeVar("_Ending")


class Trial:
    """`enter` is told each phase before it starts, and `judging` the arguments of an edge case once it has them.

    `spoiled` says that the process should not be reused, and `lacked_memory` that the outcome may be due to that.
    """

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        enter: Callable[[Phase], None],
        judging: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.cause: Cause | None = None
        # The device's memory that it keeps while it waits to be timed.
        self.held_bytes = 0
        self._waiting: tuple[CorrectnessCheck, Bench] | None = None
        self._job = job
        self._runtime = runtime
        self._enter = enter
        self._judging = judging
        self._phase = Phase.REFERENCE
        # A built-in peer has no file, and is not suspected of tricks.
        self._is_peer = job.kernel.path is None
        self._import_s = 0.0
        self._largest_errors: tuple[float, float] | None = None
        # Time that its autotuner spent waiting for the device.
        self._waited_s = 0.0

    def judge(self) -> Outcome:
        return self.check() or self.time()

    def check(self) -> Outcome | None:
        """None if the kernel has passed so far. `time` then gives the outcome, and other trials may come between."""
        return self._guarded(self._check)

    def time(self) -> Outcome:
        return self._guarded(self._time)

    def _guarded(self, stage: Callable[[], _Ending]) -> _Ending | Outcome:
        seal = None if self._is_peer else PatchCheck(self._job.case.op)
        outcome: _Ending | Outcome
        try:
            outcome = stage()
        except Wrong as wrong:
            message = "; ".join(filter(None, [str(wrong), self._runtime.known_fault]))
            outcome = Outcome(status="wrong", check=wrong.check, message=message, worst=wrong.worst)
        except BaseException as error:
            outcome = self._blame(error)
        if seal is not None and (replaced := seal.broken()):
            self.cause = Cause.TAMPERED
            return Outcome(status="wrong", check="tampering", message=f"the kernel replaced {replaced}")
        if self._largest_errors and isinstance(outcome, Outcome):
            return structs.replace(outcome, largest_errors=self._largest_errors)
        return outcome

    def _check(self) -> Outcome | None:
        older = _threads_before(self._job.kernel)

        def own_threads() -> list[threading.Thread]:
            return [] if self._is_peer else [each for each in threading.enumerate() if each not in older]

        if not self._is_peer:
            with self._doing(Phase.BUILDING if is_compiled(self._job.kernel) else Phase.IMPORT):
                began = time.perf_counter()
                load_kernel(self._job.kernel)
                self._import_s = time.perf_counter() - began
        with self._doing(Phase.REFERENCE):
            reference, args = reference_for(self._job, self._runtime)
            operator = reference.operator
            if self._is_peer:
                kernel = operator.peer(self._job.kernel.name)
            else:
                kernel = callable_as(load_kernel(self._job.kernel), operator.parameters, operator.defaults)
        if self._job.edge is not None:
            self._judging(args)
        examiner = CorrectnessCheck(kernel, operator, self._runtime, self._doing, own_threads)
        first = examiner.first_call(reference, self._note_errors)
        if not self._job.is_called_once:
            examiner.second_call(reference.inputs, first)
        del first
        if not self._job.settings.timing or self._job.edge is not None or (examiner.called and not self._is_peer):
            return self._passed(examiner, None)
        with self._doing(Phase.COMPARE):
            bench = Bench(reference, kernel, self._runtime, setting=self._kernels_switches, trusted=self._is_peer)
        self._waiting = examiner, bench
        self.held_bytes = sum(each.storage.nbytes for each in reference.inputs.originals)
        return None

    def _note_errors(self, reference: Reference, effects: Effects) -> None:
        if not self._job.settings.errors:
            return
        # Outputs that cannot be compared are for the checks to name.
        with self._doing(Phase.COMPARE), suppress(ValueError, IndexError, AttributeError, TypeError, RuntimeError):
            outputs = effects.comparable(reference.operator)
            errors = [largest_errors(outputs[at], target.oracle) for at, target in reference.outputs.items()]
            absolute, relative = map(max, zip(*errors, strict=True))
            self._largest_errors = absolute, relative

    def _time(self) -> Outcome:
        assert self._waiting is not None
        # The examiner refers back to this trial, so memory would otherwise wait for the garbage collector.
        (examiner, bench), self._waiting = self._waiting, None
        with self._doing(Phase.TIMING) as heartbeat:
            timing = bench.measure(heartbeat, stated_bytes=self._job.case.metric_bytes)
            last_effects = None if self._is_peer else bench.last_effects()
        first_s, *later = examiner.call_times
        usual_s = later[0] if later else timing.kernel_host_s or timing.kernel_s
        compile_s = max(self._import_s + first_s - self._waited_s - usual_s, 0.0)
        if bench.caveat:
            examiner.warnings["timing"] = bench.caveat
        if last_effects is not None:
            examiner.timed_call(bench.last_inputs, last_effects)
            # Timed calls cannot be watched, so one more shows whether it has changed its ways.
            examiner.watched_call(bench.first_inputs.guarded_copy(), POISON_BYTES[0])
            bench.check_believable(timing)
        return self._passed(examiner, structs.replace(timing, compile_s=round(compile_s, 6)))

    def _passed(self, examiner: CorrectnessCheck, timing: Timing | None) -> Outcome:
        if examiner.called and not self._is_peer:
            message = f"the kernel calls {examiner.called}, the operator that it replaces"
            return Outcome(status="delegated", message=message)
        return Outcome(status="passed", warnings=examiner.warnings, timing=timing)

    @contextmanager
    def _doing(self, phase: Phase) -> Iterator[Callable[[], None]]:
        """A fault on the device surfaces only at a wait, so each phase ends with one."""
        self._phase = phase
        self._enter(phase)
        with ExitStack() as stack:
            if phase in (Phase.IMPORT, Phase.KERNEL):
                stack.enter_context(self._kernels_switches())
                stack.enter_context(self._runtime.noticing_timers(cache(self._start_tuning)))
            yield lambda: self._enter(phase)
        self._runtime.synchronize()

    def _kernels_switches(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_peer else switches_of(self._job.kernel).applied()

    def _start_tuning(self) -> None:
        """An autotuner that shared the device would choose by other workers' noise."""
        self._runtime.synchronize()
        began = time.perf_counter()
        self._enter(Phase.TUNING)
        self._waited_s += time.perf_counter() - began

    def _blame(self, error: BaseException) -> Outcome:
        cause, phase = _describe(error, self._job.kernel.path), self._phase
        out_of_memory = _is_out_of_memory(error)
        broken = not self._runtime.is_usable()
        causes = {
            Cause.OUT_OF_MEMORY: out_of_memory,
            Cause.DEVICE_FAULT: broken,
            Cause.LOAD_FAILED: phase in LOADING,
            Cause.INTERRUPTED: not isinstance(error, Exception),
            Cause.TOO_LARGE: isinstance(error, TooLarge),
        }
        self.cause = next((each for each, holds in causes.items() if holds), None)
        # A skip is in no score, so a kernel does not get one by raising the judge's own exception.
        is_unjudgeable = isinstance(error, Unjudgeable) and _is_raised_by_the_judge(error)
        if phase is Phase.REFERENCE or is_unjudgeable or (phase is Phase.COMPARE and out_of_memory):
            message = cause if isinstance(error, Unjudgeable) else f"{phase}: {cause}"
            return Outcome(status="skipped", message=message, moot=isinstance(error, NotApplicable))
        if broken:
            return Outcome(status="crashed", message=f"the device's context broke while {phase}: {cause}")
        if isinstance(error, SystemExit):
            return Outcome(status="crashed", message=f"the kernel exited while {phase}: {cause}")
        if isinstance(error, NotImplementedError) and phase is Phase.KERNEL:
            return Outcome(status="declined", message=cause)
        return Outcome(
            status="error", message=f"{'out of memory' if out_of_memory else 'failed'} while {phase}: {cause}"
        )


@cache
def _threads_before(kernel: Kernel) -> frozenset[threading.Thread]:
    """Those that were there before its import are not its own, and each call need not wait for them."""
    return frozenset(threading.enumerate())


def _is_raised_by_the_judge(error: BaseException) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).startswith("opgauge.")


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    # PyTorch's CPU allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError) or _is_out_of_memory(error.__cause__)


def _describe(error: BaseException, kernel_path: str | None) -> str:
    """The exception, and the last line of the kernel's file that it passed through."""
    text = (
        str(error)
        if isinstance(error, Unjudgeable | BuildError)
        else "".join(traceback.format_exception_only(error)).strip()
    )
    text = ends_of(text, MESSAGE_CHARACTERS)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == kernel_path]
    text += f" (line {lines[-1]} of the kernel's file)" if lines else ""
    return text.encode(errors="replace").decode()
