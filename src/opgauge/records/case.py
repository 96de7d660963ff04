"""A case is an operator and its arguments, as data."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct, structs

from opgauge.records.arguments import MAX_INTEGER
from opgauge.records.definition import Definition

# The values to try for each of a kernel's tunables, by its name.
TunableSpace = tuple[tuple[str, tuple[int | float | bool | str, ...]], ...]


class Expected(Struct, frozen=True):
    """A golden output from a test file. The right answer is within `absolute + relative * |value|` of each value."""

    position: int
    shape: tuple[int, ...]
    # The values are text, since JSON has no infinity or NaN.
    values: str
    absolute: float
    relative: float


class Case(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A case is one distinct call. Its identity is `op` and `args`, and for a definition also its code and position."""

    id: str
    op: str
    args: str
    # The calls in all, and the size in bytes. Both stop at MAX_INTEGER.
    count: int
    nbytes: int
    # The calls that each model made.
    calls: tuple[tuple[str, int], ...] = ()
    # What to give a command so that it reads this case again.
    source: str = ""
    name: str | None = None
    preset: str | None = None
    primary: bool = False
    # The file's own count of the bytes that it moves, and of its operations.
    metric_bytes: int | None = None
    metric_flops: int | None = None
    expected: tuple[Expected, ...] = ()
    tunable_space: TunableSpace = ()
    # Whether only the data set's synthetic rows have it, so that reading it again takes --synthetic.
    synthetic: bool = False
    # For an operator that a user defines: its definition, and which of that one's cases this is, from 0.
    definition: Definition | None = None
    position: int = 0

    @property
    def models(self) -> list[str]:
        return [model for model, _ in self.calls]

    def without_code(self) -> "Case":
        """The case, with only the name and the digest of its definition."""
        return structs.replace(self, definition=self.definition and structs.replace(self.definition, snapshot=None))


def case_id(op: str, args: str) -> str:
    """The hash that identifies a case. `args` must be canonical text, so that every spelling gets the same id."""
    return hashlib.sha256(f"{op}\n{args}".encode()).hexdigest()[:16]


def merged_spaces(first: TunableSpace, second: TunableSpace) -> TunableSpace:
    """Returns the space that has every value of both."""
    merged = dict(first)
    for name, values in second:
        merged[name] = tuple(dict.fromkeys(merged.get(name, ()) + values))
    return tuple(merged.items())


def merged_cases(cases: Iterable[Case]) -> list[Case]:
    """Joins cases that were read separately, such as those of two runs, into one for each id.

    Every model keeps its calls. Where two cases both count one model's calls, the later count replaces the earlier,
    so a source that is given again does not count twice.
    """
    by_id: dict[str, Case] = {}
    for case in cases:
        by_id[case.id] = _merged(by_id[case.id], case) if case.id in by_id else case
    return list(by_id.values())


def _merged(earlier: Case, later: Case) -> Case:
    calls = dict(earlier.calls) | dict(later.calls)
    total = next((case.count for case in (later, earlier) if _states_a_total(case)), 0)
    return structs.replace(
        later,
        calls=tuple(sorted(calls.items())),
        count=min(max(sum(calls.values()), total), MAX_INTEGER),
        name=later.name or earlier.name,
        preset=later.preset or earlier.preset,
        synthetic=earlier.synthetic and later.synthetic,
    )


def _states_a_total(case: Case) -> bool:
    """Whether its file gave a count of its own, which is more than the sum over its models."""
    return not case.calls or case.count > sum(count for _, count in case.calls)
