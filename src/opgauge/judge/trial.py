"""Judges one job, phase by phase."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opgauge import stats
from opgauge.judge.calls import Examiner
from opgauge.judge.checks import Wrong
from opgauge.judge.loading import load_kernel
from opgauge.judge.measure import check_believable, take_samples
from opgauge.judge.reference import Reference
from opgauge.judge.subject import reference_for
from opgauge.judge.tampering import Seal
from opgauge.model.errors import Moot, Unjudgeable
from opgauge.model.job import Job, Phase
from opgauge.model.result import Outcome, Timing
from opgauge.runtimes.runtime import POISON_BYTES, Runtime

MESSAGE_CHARACTERS = 2000


class Trial:
    """`enter` is told each phase before it starts, and `judging` the arguments of an edge case once it has them.

    `spoiled` says that the process should not be reused.
    """

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        enter: Callable[[Phase], None],
        judging: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.spoiled = False
        self._job = job
        self._runtime = runtime
        self._enter = enter
        self._judging = judging
        self._phase = Phase.REFERENCE
        # A built-in peer has no file, and is not suspected of tricks.
        self._is_peer = job.kernel.path is None

    def judge(self) -> Outcome:
        seal = None if self._is_peer else Seal(self._job.case.op)
        try:
            outcome = self._judge()
        except Wrong as wrong:
            message = "; ".join(filter(None, [str(wrong), self._runtime.known_fault]))
            outcome = Outcome(status="wrong", check=wrong.check, message=message, worst=wrong.worst)
        except BaseException as error:
            outcome = self._blame(error)
        if seal is not None and (replaced := seal.broken()):
            self.spoiled = True
            return Outcome(status="wrong", check="tampering", message=f"the kernel replaced {replaced}")
        return outcome

    def _judge(self) -> Outcome:
        if not self._is_peer:
            with self._doing(Phase.IMPORT):
                kernel = load_kernel(self._job.kernel)
        with self._doing(Phase.REFERENCE):
            reference, args = reference_for(self._job, self._runtime)
            if self._is_peer:
                kernel = reference.operator.peer(self._job.kernel.name)
        if self._job.edge is not None:
            self._judging(args)
        examiner = Examiner(kernel, reference, self._runtime, self._doing)
        if self._job.is_called_once:
            examiner.first_call()
        else:
            examiner.second_call(examiner.first_call())
        timing = None
        if self._job.settings.timing and self._job.edge is None and (self._is_peer or not examiner.called):
            timing = self._time(kernel, reference, examiner)
        if examiner.called and not self._is_peer:
            message = f"the kernel calls {examiner.called}, the operator that it replaces"
            return Outcome(status="delegated", message=message)
        return Outcome(status="passed", warnings=examiner.warnings, timing=timing)

    def _time(self, kernel: Callable[..., Any], reference: Reference, examiner: Examiner) -> Timing:
        with self._doing(Phase.TIMING):
            measured = take_samples(reference, kernel, self._runtime, lambda: self._enter(Phase.TIMING))
        stated, moved = self._job.case.metric_bytes, measured.read_bytes + measured.written_bytes
        timing = stats.summarise(measured.samples, moved if stated is None else stated)
        if measured.caveat:
            examiner.warnings["timing"] = measured.caveat
        if not self._is_peer:
            examiner.timed_call(measured.last_inputs, measured.last_effects)
            # Timed calls cannot be watched, so one more shows whether it has changed its ways.
            examiner.watched_call(reference.inputs.guarded_copy(), POISON_BYTES[0])
            check_believable(timing, measured)
        return timing

    @contextmanager
    def _doing(self, phase: Phase) -> Iterator[None]:
        """A fault on the device surfaces only at a wait, so each phase ends with one."""
        self._phase = phase
        self._enter(phase)
        yield
        self._runtime.synchronize()

    def _blame(self, error: BaseException) -> Outcome:
        cause, phase = _describe(error, self._job.kernel.path), self._phase
        out_of_memory = _is_out_of_memory(error)
        broken = not self._runtime.is_usable()
        self.spoiled = broken or out_of_memory or phase is Phase.IMPORT or not isinstance(error, Exception)
        if phase is Phase.REFERENCE or isinstance(error, Unjudgeable) or (phase is Phase.COMPARE and out_of_memory):
            message = cause if isinstance(error, Unjudgeable) else f"{phase}: {cause}"
            return Outcome(status="skipped", message=message, moot=isinstance(error, Moot))
        if broken:
            return Outcome(status="crashed", message=f"the device's context broke while {phase}: {cause}")
        if isinstance(error, SystemExit):
            return Outcome(status="crashed", message=f"the kernel exited while {phase}: {cause}")
        if isinstance(error, NotImplementedError) and phase is Phase.KERNEL:
            return Outcome(status="declined", message=cause)
        return Outcome(
            status="error", message=f"{'out of memory' if out_of_memory else 'failed'} while {phase}: {cause}"
        )


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    # PyTorch's CPU allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError) or _is_out_of_memory(error.__cause__)


def _describe(error: BaseException, kernel_path: str | None) -> str:
    """The exception, and the last line of the kernel's file that it passed through."""
    text = str(error) if isinstance(error, Unjudgeable) else "".join(traceback.format_exception_only(error)).strip()
    if len(text) > MESSAGE_CHARACTERS:
        text = f"{text[: MESSAGE_CHARACTERS // 2]} ... {text[-MESSAGE_CHARACTERS // 2 :]}"
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == kernel_path]
    text += f" (line {lines[-1]} of the kernel's file)" if lines else ""
    return text.encode(errors="replace").decode()
