"""A case: an operator and its arguments, as data."""

import hashlib

from msgspec import Struct


class Expected(Struct, frozen=True):
    """An output as a test file gives it: within `absolute + relative * |value|` of these values."""

    position: int
    shape: tuple[int, ...]
    # As text, since JSON has no infinity or NaN.
    values: str
    absolute: float
    relative: float


class Case(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One distinct call. Only `op` and `args` make its identity; the rest says where it was seen."""

    id: str
    op: str
    args: str
    count: int
    nbytes: int
    calls: tuple[tuple[str, int], ...] = ()
    source: str = ""
    name: str | None = None
    preset: str | None = None
    primary: bool = False
    metric_bytes: int | None = None
    expected: tuple[Expected, ...] = ()
    # Whether only the data set's synthetic rows have it, so that reading it again takes --synthetic.
    synthetic: bool = False

    @property
    def models(self) -> list[str]:
        return [model for model, _ in self.calls]


def case_id(op: str, args: str) -> str:
    """`args` is canonical text, so that every spelling of a case gets the same id."""
    return hashlib.sha256(f"{op}\n{args}".encode()).hexdigest()[:16]
