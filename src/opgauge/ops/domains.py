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
class Between(Domain):
    """Uniform, both ends included."""

    low: float
    high: float


@dataclass(frozen=True)
class Index(Domain):
    """Below `size`, from 0 or, if it `wraps`, from -size. The first, the last and repeats are among them."""

    size: int
    wraps: bool = False


@dataclass(frozen=True)
class DistinctIndex(Domain):
    """From 0 to `size` - 1, with no repeat along `axis`, or none at all if that is None."""

    size: int
    axis: int | None = None


@dataclass(frozen=True)
class Coordinates(Domain):
    """The last dimension holds one position in a tensor of this shape."""

    shape: tuple[int, ...]
    distinct: bool = False
