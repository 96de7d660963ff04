"""The retry policy: what happens to a job, and to its worker, after something has gone wrong.

A worker only reports the cause of a failure. The supervisor and the pool look up the next step here, and carry it
out. In each table the first row that matches decides.
"""

from dataclasses import dataclass
from enum import Enum, auto

from opgauge.records.job import LOADING, Cause, Cutting, Job, Phase
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome

# After a kernel has failed to load this many times in a row, its other jobs get the same outcome without an attempt.
MAX_FAILED_LOADS = 2
# A job may be on a lost device this many times before it is suspected, and is tried on an empty device.
MAX_SHARED_LOSSES = 2
# After this many of a kernel's jobs have been blamed for a lost device, its other jobs are not attempted.
MAX_BLAMED_JOBS = 2
# From this size on, a case's offsets may not fit in 32 bits, and the judge's copies of it fill much of a device.
LARGE_BYTES = 2**31


class WorkerState(Enum):
    """The state of the worker process in a slot."""

    STOPPED = auto()
    # It has run no kernel.
    FRESH = auto()
    # It has run a kernel, which may have leaked memory or overwritten anything.
    USED = auto()


class Step(Enum):
    """What happens next to a job."""

    # The outcome stands.
    FINAL = auto()
    # The outcome is stored, but the job is an edge case that does not count.
    NOT_APPLICABLE = auto()
    # The same slot tries again in a new process.
    RETRY_IN_FRESH_WORKER = auto()
    # The pool tries again once it has stopped all the workers of a device.
    RETRY_ON_EMPTY_DEVICE = auto()
    # The job goes back into the backlog.
    RETRY_ANYWHERE = auto()
    # The job ends as `crashed`.
    BLAME_FOR_LOST_DEVICE = auto()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """The facts about one attempt at a job that decide its next step."""

    # None if the attempt left no doubt about its outcome or its worker, whether or not the kernel passed.
    cause: Cause | None
    # The phase in which it ended.
    phase: Phase
    # Whether its outcome is `skipped`, which means that the failure was in the judge's own work.
    is_skipped: bool
    is_edge_case: bool
    # The worker's state when the attempt began.
    worker: WorkerState
    # Whether other workers could have been holding some of the device's memory.
    has_contention: bool


def needs_restart(cause: Cause | None) -> bool:
    """Whether the worker must be replaced. A case that is too large is refused before it can do any harm."""
    return cause not in (None, Cause.TOO_LARGE)


def after_attempt(attempt: Attempt) -> Step:
    """The next step for a job whose attempt has ended with an outcome."""
    match attempt:
        # It ran out of memory under contention, so it may fit when it has all of it.
        case Attempt(cause=Cause.TOO_LARGE | Cause.OUT_OF_MEMORY, has_contention=True):
            return Step.RETRY_ON_EMPTY_DEVICE
        case Attempt(cause=None | Cause.TOO_LARGE | Cause.UNMET_NEED):
            return Step.FINAL
        # The judge's own work broke down, perhaps because of what an earlier job did to the process.
        case Attempt(is_skipped=True, worker=WorkerState.USED):
            return Step.RETRY_IN_FRESH_WORKER
        # An edge case counts only if the baseline passes it, and here the baseline died or hung.
        case Attempt(is_edge_case=True, phase=Phase.REFERENCE):
            return Step.NOT_APPLICABLE
        case _:
            return Step.FINAL


def cutting_after(job: Job, outcome: Outcome, phase: Phase, cause: Cause | None) -> Cutting | None:
    """How to try a job once more in pieces, if its last attempt may have failed only for its size."""
    is_large = job.case.nbytes >= LARGE_BYTES
    if job.edge is not None:
        return None
    # No estimate knows what a definition or a kernel allocates on its way.
    if cause is Cause.OUT_OF_MEMORY and (outcome.status == "skipped" or is_large):
        return Cutting.ALWAYS
    # Some of ATen's kernels have 32-bit offsets, and do not check them.
    if cause in (Cause.DEVICE_FAULT, Cause.WORKER_DIED) and phase is Phase.REFERENCE and is_large:
        return Cutting.BASELINE_TOO
    return None


def is_doubtful_skip(outcome: Outcome, phase: Phase, kernel: Kernel, cause: Cause | None) -> bool:
    """Whether this is a skip that counts only if it reproduces without the kernel, which may have caused it.

    A peer is trusted. A need that is not met is the kernel's alone, and its code has no say in that. While the
    kernel runs, only the runtime can skip a job, for a limit of the device.
    """
    is_trusted = kernel.is_peer or cause is Cause.UNMET_NEED or phase is Phase.KERNEL
    return outcome.status == "skipped" and not is_trusted


def blamed_for_skip(outcome: Outcome) -> Outcome:
    """The outcome of a job that is skipped with its kernel, even in a fresh worker, but passes without it."""
    message = f"the case can be judged without this kernel, but not once its code has run: {outcome.message}"
    return Outcome(status="error", message=message, stock_share=outcome.stock_share)


def blames_one_call(cause: Cause | None, phase: Phase) -> bool:
    """Whether a batch of a search is tried again in a fresh worker, leaving out the call that it had got to."""
    is_for_every_call = cause in (Cause.LOAD_FAILED, Cause.TAMPERED, Cause.UNMET_NEED) or phase in LOADING
    return needs_restart(cause) and not is_for_every_call


def after_device_loss(losses: int, *, was_alone: bool) -> Step:
    """The next step for a job whose device was lost. `losses` counts the times that this has happened to the job."""
    match was_alone:
        case True if losses > MAX_SHARED_LOSSES:
            return Step.BLAME_FOR_LOST_DEVICE
        case False if losses < MAX_SHARED_LOSSES:
            return Step.RETRY_ANYWHERE
        # On an empty device, no other job can be the cause.
        case _:
            return Step.RETRY_ON_EMPTY_DEVICE
