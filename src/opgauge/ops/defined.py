"""The operator of the definition that is being judged. It belongs to one job, so no kernel can supply or change it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opgauge.ops.operator import Operator
from opgauge.records.arguments import Arguments

# Gives the operator for other arguments than the case's own, or raises Unjudgeable.
Factory = Callable[[Arguments], Operator]

_current: ContextVar[tuple[str, Factory] | None] = ContextVar("definition", default=None)


@contextmanager
def defining(name: str, factory: Factory) -> Iterator[None]:
    """Inside this, `find_operator` knows the operator `name`."""
    token = _current.set((name, factory))
    try:
        yield
    finally:
        _current.reset(token)


def factory_of(name: str) -> Factory | None:
    current = _current.get()
    return current[1] if current is not None and current[0] == name else None
