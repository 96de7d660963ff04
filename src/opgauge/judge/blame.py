"""This module decides whose fault it is when a job ends in an exception."""

from opgauge.judge.candidate.errors import describe, is_device_limit, is_out_of_memory, is_unmet_need
from opgauge.judge.candidate.interface import KernelError, Patched
from opgauge.judge.checks import Wrong
from opgauge.judge.reference.setup import TooLarge
from opgauge.judge.timing.sampler import CaptureFailed
from opgauge.records.errors import BrokenDefinition, ChildEnded, NotApplicable, Unjudgeable
from opgauge.records.job import LOADING, Cause, Phase
from opgauge.records.result import Outcome
from opgauge.records.text import crash_output
from opgauge.runtimes.runtime import Runtime


def blame(error: BaseException, phase: Phase, runtime: Runtime) -> tuple[Outcome, Cause | None]:
    """The job's outcome, and the cause that its worker and its supervisor must know of, if there is one."""
    if isinstance(error, Patched):
        return Outcome(status="wrong", check="tampering", message=f"the kernel replaced {error}"), Cause.TAMPERED
    if isinstance(error, ChildEnded):
        message = f"{error} while {phase}\n{crash_output(error.printed)}".strip()
        return Outcome(status="crashed", message=message), Cause.WORKER_DIED
    if isinstance(error, Wrong):
        message = "; ".join(filter(None, [str(error), runtime.known_fault()]))
        return Outcome(status="wrong", check=error.check, message=message, worst=error.worst), None
    if isinstance(error, CaptureFailed):
        message = f"it cannot be captured in a CUDA graph: {error}"
        return Outcome(status="error", check="graph", message=message), Cause.CAPTURE_FAILED
    kind = error.kind if isinstance(error, KernelError) else None
    holds = {
        Cause.OUT_OF_MEMORY: is_out_of_memory(error),
        Cause.DEVICE_FAULT: not runtime.is_usable(),
        Cause.UNMET_NEED: is_unmet_need(error),
        Cause.LOAD_FAILED: phase in LOADING,
        Cause.INTERRUPTED: kind in ("exit", "interrupt") or not isinstance(error, Exception),
        Cause.TOO_LARGE: isinstance(error, TooLarge),
    }
    text, cause = describe(error), next((each for each in holds if holds[each]), None)
    # The search binds a kernel in the kernel's own phase, and binding may find a need that is not met.
    is_judges = phase is not Phase.KERNEL or holds[Cause.UNMET_NEED]
    if isinstance(error, BrokenDefinition) and is_judges and not holds[Cause.OUT_OF_MEMORY]:
        return Outcome(status="skipped", check="definition", message=text), cause
    if isinstance(error, Unjudgeable) and (is_judges or is_device_limit(error)):
        return Outcome(status="skipped", message=text, moot=isinstance(error, NotApplicable)), cause
    if phase is Phase.REFERENCE or (phase is Phase.COMPARE and holds[Cause.OUT_OF_MEMORY]):
        return Outcome(status="skipped", message=f"{phase}: {text}"), cause
    if holds[Cause.DEVICE_FAULT]:
        return Outcome(status="crashed", message=f"the device's context broke while {phase}: {text}"), cause
    if kind == "exit":
        return Outcome(status="crashed", message=f"the kernel exited while {phase}: {text}"), cause
    if kind == "declined" and phase is Phase.KERNEL:
        return Outcome(status="declined", message=text), cause
    failed = "out of memory" if holds[Cause.OUT_OF_MEMORY] else "failed"
    return Outcome(status="error", message=f"{failed} while {phase}: {text}"), cause
