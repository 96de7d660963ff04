"""The retry policy, as situations and their next steps. test_supervision.py stages such situations in real workers."""

import pytest

from opgauge.records.job import Cause, Phase
from opgauge.workers.retry import Attempt, Step, WorkerState, after_attempt, after_device_loss, needs_restart

USUAL = {
    "phase": Phase.KERNEL,
    "is_skipped": False,
    "is_edge_case": False,
    "worker": WorkerState.USED,
    "has_contention": False,
}
IN_REFERENCE = {"phase": Phase.REFERENCE, "is_skipped": True}
FRESH = {"worker": WorkerState.FRESH}


@pytest.mark.parametrize(
    ("cause", "circumstances", "step"),
    [
        (None, IN_REFERENCE | {"has_contention": True, "is_edge_case": True}, Step.FINAL),
        (Cause.WORKER_DIED, {"has_contention": True, "is_edge_case": True}, Step.FINAL),
        (Cause.WORKER_DIED, IN_REFERENCE, Step.RETRY_IN_FRESH_WORKER),
        (Cause.WORKER_DIED, IN_REFERENCE | FRESH, Step.FINAL),
        (Cause.TIMED_OUT, IN_REFERENCE | {"is_edge_case": True}, Step.RETRY_IN_FRESH_WORKER),
        (Cause.TIMED_OUT, IN_REFERENCE | FRESH | {"is_edge_case": True}, Step.NOT_APPLICABLE),
        (Cause.OUT_OF_MEMORY, {}, Step.FINAL),
        (Cause.OUT_OF_MEMORY, IN_REFERENCE, Step.RETRY_IN_FRESH_WORKER),
        (Cause.OUT_OF_MEMORY, IN_REFERENCE | {"has_contention": True}, Step.RETRY_ON_EMPTY_DEVICE),
        (Cause.TOO_LARGE, IN_REFERENCE | {"has_contention": True}, Step.RETRY_ON_EMPTY_DEVICE),
        (Cause.TOO_LARGE, IN_REFERENCE | {"is_edge_case": True}, Step.FINAL),
    ],
)
def test_the_step_after_an_attempt(cause, circumstances, step):
    assert after_attempt(Attempt(cause=cause, **USUAL | circumstances)) is step


def test_a_job_is_blamed_for_a_lost_device_only_alone_and_on_the_third_loss():
    shared, alone = ([after_device_loss(n, was_alone=each) for n in (1, 2, 3)] for each in (False, True))
    assert shared == [Step.RETRY_ANYWHERE, Step.RETRY_ON_EMPTY_DEVICE, Step.RETRY_ON_EMPTY_DEVICE]
    assert alone == [Step.RETRY_ON_EMPTY_DEVICE, Step.RETRY_ON_EMPTY_DEVICE, Step.BLAME_FOR_LOST_DEVICE]


def test_only_a_refused_case_leaves_its_worker_fit_for_more():
    assert [cause for cause in [None, *Cause] if not needs_restart(cause)] == [None, Cause.TOO_LARGE]
