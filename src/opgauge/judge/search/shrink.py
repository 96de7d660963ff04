"""Reduces a generated call on which a kernel does not pass to the changes that cause that, and to small sizes."""

from contextlib import suppress
from dataclasses import dataclass

from opgauge.judge.search import tensors
from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft
from opgauge.judge.search.menu import Menu
from opgauge.judge.search.probe import Exhausted, Prober
from opgauge.judge.search.sizes import Dimension
from opgauge.records.result import Outcome

# One past each power of two, where a kernel needs a second block or runs out of something.
_LADDER = (3, *(2**power + 1 for power in range(2, 17)))
OTHER_VALUES_TRIED = 3


@dataclass(frozen=True)
class Trouble:
    """A call on which the kernel did not pass, and the changes that make it from the base."""

    changes: tuple[Change, ...]
    draft: Draft
    outcome: Outcome


class Shrinker:
    """Keeps the smallest call so far with the same status, so that it has an answer whenever it must stop."""

    def __init__(self, base: Base, menu: Menu, prober: Prober, trouble: Trouble) -> None:
        self._base, self._menu, self._prober, self._best = base, menu, prober, trouble
        self._smallest: list[Dimension] = []
        # Clauses that say more than a change's own text, by that change.
        self._texts: dict[Change, str] = {}
        self._without_changes = "at sizes that no recorded case has"

    def shrink(self) -> tuple[Trouble, str]:
        """Gives the smallest call, and the condition under which it happens."""
        with suppress(Exhausted):
            self._drop_changes()
            if self._best.outcome.failed:
                self._lower_sizes()
                self._generalise()
                self._lower_other_sizes()
        clauses = [self._texts.get(change, change.text) for change in self._best.changes]
        return self._best, f"when {' and '.join(clauses)}" if clauses else self._without_changes

    def _recurs(self, changes: tuple[Change, ...], smallest: list[Dimension]) -> Trouble | bool | None:
        """The trouble if it recurs, False if the kernel passes, and None if neither."""
        draft = self._base.build(changes, smallest=smallest)
        if draft is None or (outcome := self._prober.outcome(draft)) is None:
            return None
        if outcome.status == self._best.outcome.status:
            return Trouble(changes, draft, outcome)
        return False if outcome.status == "passed" else None

    def _try(self, changes: tuple[Change, ...], smallest: list[Dimension] | None = None) -> bool:
        found = self._recurs(changes, smallest or self._smallest)
        if isinstance(found, Trouble):
            self._best, self._smallest = found, smallest or self._smallest
        return isinstance(found, Trouble)

    def _drop_changes(self) -> None:
        if self._try(()):
            return
        # A kernel may decline a dtype or an argument. Those go first, so that they cannot hide a real error.
        order = sorted(self._best.changes, key=lambda change: change.aspect not in (Aspect.DTYPE, Aspect.ARGUMENT))
        # Twice over, since one change may have been needed only to make another valid.
        for change in order * 2:
            if change in self._best.changes:
                self._try(tuple(each for each in self._best.changes if each != change))

    def _lower_sizes(self) -> None:
        """Bisects for the least power of two past which the trouble starts."""
        for dimension in self._base.dimensions:
            sizes = (each for each in self._best.changes if each.aspect is Aspect.SIZE)
            if (changed := next((each for each in sizes if each.subject == str(dimension)), None)) is None:
                continue
            rungs = [size for size in _LADDER if dimension.read(self._base.draft) < size < changed.value]
            while rungs:
                middle = len(rungs) // 2
                lower = tensors.resize(self._base, dimension, rungs[middle])
                if self._try(self._replacing(changed, lower)):
                    changed, rungs = lower, rungs[:middle]
                else:
                    rungs = rungs[middle + 1 :]
            for size in (changed.value - 1, changed.value - 2) if changed.value in _LADDER[1:] else ():
                under = tensors.resize(self._base, dimension, size)
                if self._recurs(self._replacing(changed, under), []) is False:
                    self._texts[changed] = f"{dimension} is past {size:,}"
                    break

    def _generalise(self) -> None:
        """Says "alpha is not 1" where other values fail too, and which sizes pass where it needs no change at all."""
        if not self._best.changes and (aligned := tensors.aligned(self._base)) and self._recurs(aligned, []) is False:
            self._without_changes = f"when its sizes are not multiples of {tensors.ALIGNED}"
        for change in (each for each in self._best.changes if each.aspect is Aspect.ARGUMENT):
            options = self._menu.options.get(Aspect.ARGUMENT, [])
            others = [own for own, *more in options if not more and own.subject == change.subject and own != change]
            tried = [self._recurs(self._replacing(change, other), []) for other in others[:OTHER_VALUES_TRIED]]
            if any(tried) and False not in tried:
                self._texts[change] = f"{change.subject} is not {self._base.usual_text(change.subject)}"

    def _lower_other_sizes(self) -> None:
        if not self._try(self._best.changes, list(self._base.dimensions)):
            for dimension in self._base.dimensions:
                self._try(self._best.changes, [*self._smallest, dimension])

    def _replacing(self, old: Change, new: Change) -> tuple[Change, ...]:
        return tuple(new if each == old else each for each in self._best.changes)
