"""Policies answer the question "did it pass?". Each part of the product that asks has a named policy here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from opgauge.records.result import FAILED, Result, Status

# The statuses that say neither right nor wrong, and that a user may choose to count as failures.
OPTIONAL_FAILURES: tuple[Status, ...] = ("declined", "delegated", "skipped")


class Decision(Enum):
    """A decision is what a policy makes of a set of results."""

    PASSED = auto()
    FAILED = auto()
    # Nothing failed, but nothing that counts passed either.
    NOT_JUDGED = auto()


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A policy says which statuses count against a kernel, and which passes count for it."""

    fails_on: frozenset[Status] = FAILED
    # More statuses that fail it, on recorded cases only.
    recorded_fails_on: frozenset[Status] = frozenset()
    # If so, passing derived cases alone is not enough.
    needs_recorded_pass: bool = True
    # The percentage of the selected cases that a kernel must pass.
    least_coverage: float = 0.0

    def also_failing_on(self, statuses: Collection[Status]) -> "Policy":
        """Only delegation counts on a derived case, since a kernel need not support calls that no model makes."""
        anywhere = {each for each in statuses if each == "delegated"}
        return replace(
            self, fails_on=self.fails_on | anywhere, recorded_fails_on=self.recorded_fails_on | set(statuses)
        )

    def is_enough(self, coverage: float) -> bool:
        """`coverage` is a share from 0 to 1. Rounding keeps 29 cases of 100 from falling short of 29%."""
        return round(100 * coverage, 9) >= self.least_coverage

    def failures(self, results: Iterable[Result]) -> list[Result]:
        return [
            each
            for each in results
            if each.status in self.fails_on or (each.edge is None and each.status in self.recorded_fails_on)
        ]

    def decide(self, results: Iterable[Result]) -> Decision:
        listed = list(results)
        if self.failures(listed):
            return Decision.FAILED
        counted = (each for each in listed if each.edge is None or not self.needs_recorded_pass)
        return Decision.PASSED if any(each.status == "passed" for each in counted) else Decision.NOT_JUDGED


# The exit status of `opgauge run`. It may be asked for one edge case alone.
COMMAND = Policy(needs_recorded_pass=False)
# `Submission.passed`, which may be a model's reward: a candidate must do all of the task itself.
SUBMISSION = Policy(fails_on=FAILED | {"delegated"}, recorded_fails_on=frozenset({"declined"}))
# The pytest plugin. A kernel that declines every case is not written yet, so its test is skipped.
PYTEST = Policy(fails_on=FAILED | {"delegated"})
# `enable`. A call that a kernel declines or delegates still ends in ATen, so only a failure bars it.
ENABLE = Policy()
