"""The values that a tensor argument may hold. Rules name these; the judge turns them into tensors."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class Domain:
    """`planted` values are put in on purpose, because chance would seldom draw them."""

    # Whether any of its values may stand at any position.
    is_elementwise: ClassVar[bool] = True
    planted: tuple[float, ...] = ()


@dataclass(frozen=True)
class Signed(Domain):
    """Normal floats times `scale`, small integers of both signs, or fair booleans."""

    scale: float = 1.0


@dataclass(frozen=True)
class Tied(Domain):
    """A few whole numbers of both signs, so that many elements are equal."""


@dataclass(frozen=True)
class Positive(Domain):
    """Well above zero."""


@dataclass(frozen=True)
class Nonzero(Domain):
    """Of both signs, and well away from zero."""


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

    is_elementwise = False
    size: int
    axis: int | None = None


@dataclass(frozen=True)
class Coordinates(Domain):
    """Dimension `axis` holds one position in a tensor of this shape."""

    is_elementwise = False
    shape: tuple[int, ...]
    distinct: bool = False
    axis: int = -1


@dataclass(frozen=True)
class Offsets(Domain):
    """Where each segment of `total` items starts: sorted, from 0, with an empty segment, and if `closed` to `total`."""

    is_elementwise = False
    total: int
    closed: bool = False


@dataclass(frozen=True)
class Derived(Domain):
    """Computed from the other arguments by the rule's `derive`."""

    is_elementwise = False
