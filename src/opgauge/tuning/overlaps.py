"""Counts the calls that a definition's kernel keeps once larger definitions have taken theirs."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from opgauge.store.tuning import Choice

# A definition's name, and the arguments of one of its cases.
CaseKey = tuple[str, str]


class Overlaps:
    """A step's calls of each case, by the cases of larger definitions that share nodes with them."""

    def __init__(self) -> None:
        self._calls: dict[CaseKey, Counter[frozenset[CaseKey]]] = defaultdict(Counter)

    def note(self, case: CaseKey, larger: frozenset[CaseKey]) -> None:
        self._calls[case][larger] += 1

    def calls_left(self, choice: Choice, others: Iterable[Choice]) -> int:
        taken = {(each.op, args) for each in others for args in each.cases}
        own = (each for args in choice.cases for each in self._calls[choice.op, args].items())
        return choice.calls - sum(count for larger, count in own if not taken.isdisjoint(larger))
