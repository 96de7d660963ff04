"""Groups the results that did not pass by their cause, and says what a kernel does not support."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opgauge.records.result import Result

CONDITIONS_SHOWN = 8


class Group(NamedTuple):
    """Results of one kernel with one status, check and cause. `example` shows that cause most plainly."""

    example: Result
    results: list[Result]

    @property
    def other_conditions(self) -> list[str]:
        conditions = (each.condition for each in self.results if each.condition != self.example.condition)
        return list(dict.fromkeys(filter(None, conditions)))


def trouble_groups(results: Iterable[Result]) -> list[Group]:
    """Failures first. What the search found a kernel to decline is left to `unsupported`."""
    groups: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for result in sorted(results, key=_plainest_first):
        if result.status != "passed" and not _is_unsupported(result):
            groups[result.op, result.kernel, result.status, result.check, result.cause].append(result)
    found = [Group(members[0], members) for members in groups.values()]
    return sorted(found, key=lambda group: (not group.example.failed, group.example.op, group.example.kernel))


def unsupported(results: Iterable[Result]) -> Iterator[tuple[str, str, str]]:
    """Each operator and kernel, with the conditions under which the kernel declined generated calls."""
    conditions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for result in filter(_is_unsupported, results):
        conditions[result.op, result.kernel].add((result.condition or "").removeprefix("when "))
    for (op, kernel), own in sorted(conditions.items()):
        clauses = _merged(own)
        more = f"; and in {len(clauses) - CONDITIONS_SHOWN} more ways" if len(clauses) > CONDITIONS_SHOWN else ""
        yield op, kernel, "; ".join(clauses[:CONDITIONS_SHOWN]) + more


def _merged(conditions: set[str]) -> list[str]:
    """Turns "dim is 0" and "dim is 1" into "dim is 0 or 1", and puts conditions of one clause first."""
    values: dict[str, list[str]] = defaultdict(list)
    for condition in sorted(conditions, key=lambda each: (each.count(" and "), each)):
        subject, _, value = condition.partition(" is ")
        if " and " in condition or not value:
            if not set(condition.split(" and ")) & (conditions - {condition}):
                values[condition] = []
        else:
            values[subject].append(value)
    return [f"{subject} is {' or '.join(own)}" if own else subject for subject, own in values.items()]


def _is_unsupported(result: Result) -> bool:
    return result.status == "declined" and result.condition is not None


def _plainest_first(result: Result) -> tuple[bool, bool, int, int]:
    """A recorded case shows a fault most plainly, and after that a call whose condition is known."""
    return result.edge is not None, result.condition is None, (result.condition or "").count(" and "), len(result.args)
