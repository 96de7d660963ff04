"""The limits on the time and the memory that untrusted expressions and templates may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

MAX_SECONDS = 10
MAX_STEPS = 1_000_000
# Characters and list items that one evaluation may make in all, including those that it throws away.
MAX_SIZE = 2**23
_STEPS_BETWEEN_CLOCKS = 1024


class PastLimit(ValueError):
    """The error for an expression or a template that takes too much time or memory."""


@dataclass
class _Spent:
    """What one evaluation has used so far."""

    deadline: float
    steps: int = 0
    size: int = 0

    def check_clock(self) -> None:
        # The thread's own time, so that a busy machine does not change the outcome.
        if time.thread_time() > self.deadline:
            raise PastLimit(f"the expressions and templates of one call take more than {MAX_SECONDS} s")


_spent: ContextVar[_Spent] = ContextVar("spent")


@contextmanager
def limited() -> Iterator[None]:
    """Surrounds one evaluation. Evaluations inside another `limited` block share that block's time."""
    outer = _spent.get(None)
    spent = _Spent(outer.deadline if outer else time.thread_time() + MAX_SECONDS)
    spent.check_clock()
    token = _spent.set(spent)
    try:
        yield
    finally:
        _spent.reset(token)


def spend(size: int = 0) -> None:
    """Counts one step, which is about to make or read `size` characters or items."""
    spent = _spent.get()
    spent.steps += 1
    spent.size += size
    if spent.size > MAX_SIZE:
        raise PastLimit(f"it makes more than {MAX_SIZE:,} characters and list items")
    if spent.steps > MAX_STEPS:
        raise PastLimit(f"it takes more than {MAX_STEPS:,} steps")
    if spent.steps % _STEPS_BETWEEN_CLOCKS == 0:
        spent.check_clock()
