"""The interface through which the pool uses the workers of one device, on this machine or on another."""

from typing import NamedTuple, Protocol

from opgauge.records.job import Environment, Job
from opgauge.records.result import Outcome
from opgauge.workers.retry import Step


class JobOutcome(NamedTuple):
    """A job and the outcome of its last attempt."""

    job: Job
    outcome: Outcome
    # The arguments that were judged. For an edge case, only the worker can work them out.
    args: str
    # FINAL, or RETRY_ON_EMPTY_DEVICE, which only the pool can arrange.
    next_step: Step = Step.FINAL


class DeviceLost(Exception):
    """The error raised when a device's machine, or the process that holds its workers, is gone."""


class DeviceWorkers(Protocol):
    """The workers of one device. Each works in a numbered slot, which outlasts the workers that pass through it.

    Different slots may be called from different threads at once. Any call may raise DeviceLost, after which `open`
    may bring the device back.
    """

    # What messages call the device.
    name: str

    def open(self) -> tuple[Environment, int]:
        """Waits for a first worker to start, and returns the device's environment and its number of slots."""

    def judge(self, slot: int, job: Job) -> list[JobOutcome]:
        """Gives the slot a job, and returns the jobs that ended meanwhile.

        A job whose timing is deferred, or whose skip has yet to be confirmed, is returned by a later call or by
        `finish`. The caller must `finish` one kernel's jobs before it gives the slot another kernel's.
        """

    def judge_alone(self, slot: int, job: Job) -> list[JobOutcome]:
        """Judges a job to its end, on a device whose workers the caller has all stopped."""

    def finish(self, slot: int) -> list[JobOutcome]:
        """Ends every job that the slot still holds, and returns them."""

    def cancel(self, slot: int, ticket: int) -> None:
        """Makes the slot's call, or else its next, kill the worker and end its jobs, if their kernel has this ticket.

        Unlike the other methods, it may be called while the slot is busy. It does not wait.
        """

    def stop_worker(self, slot: int, renew: bool) -> None:
        """Stops the slot's worker. With `renew`, it leaves a fresh one ready."""

    def close(self) -> None:
        """Stops every worker for good. Calls that other threads are making then end too."""
