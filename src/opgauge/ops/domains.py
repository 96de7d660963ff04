"""Domains, which say what values a tensor argument may hold."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class Domain:
    """A domain is the set of values that are valid in a tensor argument, and the way to draw from it.

    A rule gives one for each argument that needs it, and the judge draws seeded tensors from it. The input of `log` is
    `Positive()`. A sigmoid's saved output is `Between(0, 1, planted=(0, 1))`. The default is `Signed()`.
    """

    # Whether the elements are independent of each other, so that they stay valid in any order.
    is_elementwise: ClassVar[bool] = True
    # Values that are put in on purpose, such as a function's boundary, because chance would seldom draw them.
    planted: tuple[float, ...] = ()
    # Whether edge cases and the search may put a NaN in it. They may not where ATen's own paths disagree on one.
    takes_nan: bool = True


@dataclass(frozen=True)
class Signed(Domain):
    """Any values: normally distributed floats times `scale`, small integers of both signs, or random booleans."""

    scale: float = 1.0


@dataclass(frozen=True)
class Tied(Domain):
    """A few whole numbers of both signs, so that many elements are equal."""


@dataclass(frozen=True)
class Positive(Domain):
    """Values that are well above zero, as for a logarithm or a variance."""


@dataclass(frozen=True)
class Nonzero(Domain):
    """Values of both signs that are well away from zero, as for a divisor."""


@dataclass(frozen=True)
class Between(Domain):
    """Values drawn uniformly from `low` to `high`, both included."""

    low: float
    high: float


@dataclass(frozen=True)
class Index(Domain):
    """Indices into a dimension of `size` elements. If it `wraps`, negative indices are drawn too.

    The first index, the last index and some repeats are always planted among them.
    """

    size: int
    wraps: bool = False


@dataclass(frozen=True)
class DistinctIndex(Domain):
    """Indices from 0 to `size` - 1 that never repeat along `axis`, or anywhere if `axis` is None."""

    is_elementwise = False
    size: int
    axis: int | None = None


@dataclass(frozen=True)
class Coordinates(Domain):
    """Positions in a tensor of this `shape`, with the coordinates of each position laid along `axis`.

    If they are `distinct`, no position comes twice.
    """

    is_elementwise = False
    shape: tuple[int, ...]
    distinct: bool = False
    axis: int = -1


@dataclass(frozen=True)
class Offsets(Domain):
    """The starts of segments that divide `total` items, in order from 0, with an empty segment among them.

    If they are `closed`, the last offset is `total` itself.
    """

    is_elementwise = False
    total: int
    closed: bool = False


@dataclass(frozen=True)
class GroupEnds(Domain):
    """The ends of groups that divide `total` items, each at a multiple of `unit` except that the last is `total`.

    Among three or more groups, an empty one always comes before one that is not empty.
    """

    is_elementwise = False
    total: int
    unit: int = 1


@dataclass(frozen=True)
class Counts(Domain):
    """Whole numbers that add up to `total`, as the numbers of tokens that go to each expert do."""

    is_elementwise = False
    total: int


@dataclass(frozen=True)
class Sorted(Domain):
    """Values that rise along the last dimension, as the boundaries of buckets do. Every other one is whole."""

    is_elementwise = False


@dataclass(frozen=True)
class Given(Domain):
    """Values that are not drawn by the judge, but come from a definition through the operator's `given`."""

    is_elementwise = False


@dataclass(frozen=True)
class Derived(Domain):
    """Values that are not drawn, but computed from the other arguments by the rule's `derive`."""

    is_elementwise = False
