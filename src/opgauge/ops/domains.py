"""The values that a tensor argument may hold. Rules name these; the judge turns them into tensors."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Domain:
    """`planted` values are put in on purpose, because chance would seldom draw them."""

    planted: tuple[float, ...] = ()


@dataclass(frozen=True)
class Signed(Domain):
    """Normal floats, small integers of both signs, or fair booleans."""


@dataclass(frozen=True)
class Positive(Domain):
    """Well away from zero."""


@dataclass(frozen=True)
class Index(Domain):
    """From 0 to `size` - 1. The first, the last and repeats are always among them."""

    size: int
