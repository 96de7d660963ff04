"""Judges one job, phase by phase."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opgauge import stats
from opgauge.judge.checks import Checker, Wrong
from opgauge.judge.inputs import Inputs
from opgauge.judge.loading import load_kernel
from opgauge.judge.measure import take_samples, traffic
from opgauge.judge.reference import Effects, Reference, make_reference
from opgauge.judge.vouching import check_oracle
from opgauge.judge.watch import Watch
from opgauge.model.argument_text import parse_arguments
from opgauge.model.errors import Unjudgeable
from opgauge.model.job import Job, Phase
from opgauge.model.result import Outcome
from opgauge.ops import find_operator
from opgauge.runtimes.runtime import POISON_BYTES, Runtime

# The original, and copies for the baseline, the oracle (up to four times as wide) and two calls.
INPUT_COPIES = 8
MESSAGE_CHARACTERS = 2000


class Trial:
    """`enter` is told each phase before it starts. `spoiled` says that the process should not be reused."""

    def __init__(self, job: Job, runtime: Runtime, enter: Callable[[Phase], None]) -> None:
        self.spoiled = False
        self._job = job
        self._runtime = runtime
        self._enter = enter
        self._phase = Phase.REFERENCE

    def judge(self) -> Outcome:
        try:
            return self._judge()
        except Wrong as wrong:
            message = "; ".join(filter(None, [str(wrong), self._runtime.known_fault]))
            return Outcome(status="wrong", check=wrong.check, message=message, worst=wrong.worst)
        except BaseException as error:
            return self._blame(error)

    def _judge(self) -> Outcome:
        kernel = None
        if self._job.kernel.path is not None:
            with self._doing(Phase.IMPORT):
                kernel = load_kernel(self._job.kernel)
        with self._doing(Phase.REFERENCE):
            reference = self._reference()
        function = kernel or reference.operator.peer(self._job.kernel.name)
        checker = Checker(reference)
        called = self._check_calls(function, reference, checker)
        if called and kernel is not None:
            return Outcome(status="delegated", message=f"the kernel calls {called}, the operator that it replaces")
        if not self._job.settings.timing:
            return Outcome(status="passed", warnings=checker.warnings)
        with self._doing(Phase.TIMING):
            samples, caveat = take_samples(reference, function, self._runtime, lambda: self._enter(Phase.TIMING))
            stated = self._job.case.metric_bytes
            timing = stats.summarise(samples, sum(traffic(reference)) if stated is None else stated)
        return Outcome(
            status="passed", warnings=checker.warnings | ({"timing": caveat} if caveat else {}), timing=timing
        )

    @contextmanager
    def _doing(self, phase: Phase) -> Iterator[None]:
        """A fault on the device surfaces only at a wait, so each phase ends with one."""
        self._phase = phase
        self._enter(phase)
        yield
        self._runtime.synchronize()

    def _reference(self) -> Reference:
        case = self._job.case
        arguments = parse_arguments(case.args)
        operator = find_operator(case.op, arguments, self._runtime.name)
        stored = sum(spec.span * spec.dtype.itemsize for spec in arguments.tensors())
        needed, free = INPUT_COPIES * max(stored, case.nbytes), self._runtime.free_bytes()
        if needed > free:
            raise Unjudgeable(f"judging it needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
        reference = make_reference(operator, Inputs(operator, self._job.settings.seed, self._runtime.device))
        check_oracle(reference, case.expected)
        return reference

    def _check_calls(self, function: Callable[..., Any], reference: Reference, checker: Checker) -> str | None:
        """Raises Wrong, or returns the operator that the kernel handed its work to, if any."""
        earlier, called = None, None
        for poison in POISON_BYTES:
            with self._doing(Phase.COMPARE):
                call = reference.inputs.copy()
            with self._doing(Phase.KERNEL), Watch(reference.operator.dispatcher_names, poison) as watch:
                returned = self._runtime.stage(function, call.positional, call.keyword)()
            with self._doing(Phase.COMPARE), torch.no_grad():
                effects = Effects.of(call, returned)
                checker.check(effects, earlier=earlier)
            earlier, called = effects, called or watch.called
        return called

    def _blame(self, error: BaseException) -> Outcome:
        cause, phase = _describe(error, self._job.kernel.path), self._phase
        out_of_memory = _is_out_of_memory(error)
        broken = not self._runtime.is_usable()
        self.spoiled = broken or out_of_memory or phase is Phase.IMPORT or not isinstance(error, Exception)
        if phase is Phase.REFERENCE or isinstance(error, Unjudgeable) or (phase is Phase.COMPARE and out_of_memory):
            return Outcome(status="skipped", message=cause if isinstance(error, Unjudgeable) else f"{phase}: {cause}")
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
