"""The base of a search: a recorded call made small, with what the baseline has shown about its sizes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from opgauge.cases.edges.resize import size_maps
from opgauge.judge.search.draft import Aspect, Change, Draft, Slot, strides_in_order
from opgauge.judge.search.reach import Reach
from opgauge.judge.search.sizes import (
    IS_A_SIZE,
    LARGEST_PLAIN_NUMBER,
    Dimension,
    equal_sizes,
    largest_tensor,
    loose_numbers,
)
from opgauge.ops.operator import Operator
from opgauge.ops.rule import FIT_ERRORS
from opgauge.records.arguments import Arguments, TensorSpec, value_text
from opgauge.records.errors import NotApplicable, Unjudgeable

# Where other sizes cannot give way to a long one, a call may be this large.
MOST_ELEMENTS = 2**22
# Sizes that fill no vector, warp or block evenly, by the rank of the largest tensor.
_ODD_SIZES = {1: (333, 37), 2: (67, 37, 43, 19), 3: (19, 11, 37, 13, 17)}
_ODD_SIZES_BEYOND = (11, 7, 13, 9, 15, 17)
# Tensor cores and packed formats may need sizes to be multiples of one of these.
_UNITS = (16, 32, 128)
MOST_LISTED = 3
MOST_SUBSETS = 64

# Runs the baseline. Gives the elements in its largest output, or None if it refuses the call.
Accepts = Callable[[Arguments], int | None]
# Runs the kernel on a call that the baseline accepts.
Declines = Callable[[Arguments], bool]


class Base:
    """A small version of a recorded call, from which `build` makes calls that differ by some changes.

    Nothing here knows an operator. Sizes that were equal stay equal, and the baseline shows which versions are valid.
    It also shows which sizes were equal only by chance: a 64 x 64 product has three dimensions and not one.
    `declines` rules out more versions, for a kernel that takes only some sizes.
    """

    def __init__(
        self,
        operator: Operator,
        recorded: Arguments,
        reach: Reach,
        accepts: Accepts,
        declines: Declines = lambda _: False,
    ) -> None:
        self.operator, self.recorded, self._accepts, self._declines = operator, recorded, accepts, declines
        self.reach = reach
        # Every size that is changed is rounded up to a multiple of this.
        self.unit = 1
        self._orders: dict[Slot, list[int]] = {}
        self.draft, self._groups, self._output_elements = self._first_valid()
        # A case that gives its indices has sizes and axes that must stay as they are.
        self.is_pinned = not self._groups and bool(self.draft.tensors())
        self._least = self._least_sizes()
        self.dimensions = [part for group in self._groups for part in self._split(group)]
        numbers = (place for group in self._groups for place in group.places if place.axis is None)
        # The parameters that hold sizes, and so change whenever a tensor's shape does.
        self.size_parameters = {place.slot.parameter for place in numbers} | {
            name for name in operator.parameters if IS_A_SIZE.fullmatch(name)
        }

    def build(self, changes: Iterable[Change], *, smallest: Iterable[Dimension] = ()) -> Draft | None:
        """The base with these changes, and with `smallest` at their least. None if it is invalid or too large."""
        ordered, start = sorted(changes, key=lambda change: change.aspect), self.draft.copy()
        for dimension in smallest:
            dimension.write(start, self.least(dimension))
        sizes = [each for each in ordered if each.aspect is Aspect.SIZE]
        for giving_way in [None, *reversed(self._groups)]:
            if giving_way is not None:
                giving_way.write(start, self._least[giving_way])
            draft = start.copy()
            for change in sizes:
                change.apply(draft)
            if (elements := self._elements(draft)) <= self.reach.elements:
                break
        if elements > MOST_ELEMENTS:
            return None
        finished = self._finished(draft, ordered[len(sizes) :])
        return finished if finished and largest_tensor(finished) <= MOST_ELEMENTS else None

    def least(self, dimension: Dimension) -> int:
        return next(size for group, size in self._least.items() if dimension.places[0] in group.places)

    def usual_text(self, parameter: str) -> str:
        return value_text(self.draft[Slot(parameter)])

    def accepts(self, draft: Draft | None) -> bool:
        return draft is not None and self._accepts(draft.arguments()) is not None

    def _finished(self, draft: Draft, changes: Sequence[Change] = ()) -> Draft | None:
        """Applies the changes, and between them gives dependent arguments their shapes and tensors their layout."""
        try:
            for change in (each for each in changes if each.aspect < Aspect.LAYOUT):
                change.apply(draft)
            for name, fitted in (self.operator.fit(draft.named()) if self.operator.fit else {}).items():
                _fit(draft, name, fitted)
        except FIT_ERRORS:
            return None
        for slot, spec in draft.drawn().items():
            if len(order := self._orders.get(slot, ())) == len(spec.shape) > 0:
                draft.update_tensor(slot, stride=strides_in_order(spec.shape, list(order)))
        for change in (each for each in changes if each.aspect >= Aspect.LAYOUT):
            change.apply(draft)
        return draft

    def _elements(self, draft: Draft) -> float:
        """In its largest tensor. The outputs' are estimated, since they must be known before the call is made."""
        growth = math.prod((each.read(draft) / each.read(self.draft)) ** each.growth for each in self.dimensions)
        return max(largest_tensor(draft), self._output_elements * growth)

    def _output_of(self, draft: Draft) -> int | None:
        finished = self._finished(draft.copy())
        if finished is None or largest_tensor(finished) > MOST_ELEMENTS:
            return None
        elements = self._accepts(arguments := finished.arguments())
        return None if elements is None or self._declines(arguments) else elements

    def _first_valid(self) -> tuple[Draft, list[Dimension], int]:
        for draft, groups, unit in self._small_versions():
            if elements := self._output_of(draft):
                self.unit = unit
                return draft, groups, elements
        raise NotApplicable("the baseline accepts no small version of it")

    def _small_versions(self) -> Iterator[tuple[Draft, list[Dimension], int]]:
        """Candidates with their equal sizes and their unit, the most general first."""
        whole = Draft.of(self.operator, self.recorded)
        for slot, spec in whole.drawn().items():
            if spec.stride is not None and 0 not in spec.stride:
                self._orders[slot] = sorted(range(len(spec.shape)), key=lambda dim: -spec.strides[dim])
            whole.update_tensor(slot, stride=None)
        short = whole.copy()
        for name in [name for name in ("tensors",) if isinstance(short.given.get(name), list)]:
            short.given[name] = short.given[name][:MOST_LISTED]
        for draft in (_unpinned(short), short):
            if any(spec.values is not None and not spec.dtype.is_float for spec in draft.tensors().values()):
                yield draft, [], 1
                continue
            groups = equal_sizes(draft)
            large = [each for each in groups if each.recorded > LARGEST_PLAIN_NUMBER]
            leading = [each for each in large if any((place.axis or 0) < 2 for place in each.places)]
            batch = [each for each in large if any(place.axis == 0 for place in each.places)]
            odd = _ODD_SIZES.get(draft.rank if draft.tensors() else 2, _ODD_SIZES_BEYOND)
            for changing in (large, leading, batch):
                small = _resized(draft, changing, sorted(odd[at % len(odd)] for at in range(len(changing))))
                yield small, groups, 1
                for slot in loose_numbers(small := small.copy(), groups):
                    small[slot] = 3
                yield small, groups, 1
                for unit in _UNITS:
                    # Powers of two, since some kernels take nothing else.
                    yield _resized(draft, changing, [unit << min(at, 2) for at in range(len(changing))]), groups, unit
                if changing is large and self.operator.chain is not None:
                    for sizes in size_maps((each.recorded for each in large), odd):
                        lowered = [each for each in large if each.recorded in sizes]
                        yield _resized(draft, lowered, [sizes[each.recorded] for each in lowered]), groups, 1
            yield draft, groups, 1

    def _least_sizes(self) -> dict[Dimension, int]:
        """For each group, the least size over 1 that the baseline accepts while the earlier groups are at theirs."""
        draft, least = self.draft.copy(), {}
        for group in self._groups:
            usual = group.read(draft)
            for size in [*(each for each in (max(2, self.unit), 3, 5) if each < usual), usual]:
                group.write(draft, size)
                if size == usual or self._output_of(draft):
                    least[group] = size
                    break
        return least

    def _split(self, group: Dimension) -> Iterator[Dimension]:
        """The smallest sets of its places that can take another size by themselves."""
        remaining = list(group.places)
        # Only a baseline that checks its arguments' shapes can be asked. Another would read out of bounds.
        can_ask = self.operator.checks_shapes or self.operator.fit is not None
        subsets = (each for count in range(1, len(remaining)) for each in itertools.combinations(group.places, count))
        for places in itertools.islice(subsets, MOST_SUBSETS if can_ask else 0):
            if set(places) < set(remaining) and (part := self._tried(replace(group, places=places))):
                others = replace(group, places=tuple(place for place in remaining if place not in places))
                # A reference may leave the end of a longer tensor unread. The other places then cannot grow alone.
                if self.operator.chain is None or self._tried(others):
                    remaining = list(others.places)
                    yield from [part] if self._has_effect(part) else []
        rest = replace(group, places=tuple(remaining))
        if self._has_effect(rest) and (group.recorded > 1 or self._tried(rest)):
            yield self._tried(rest) or rest

    def _grown(self, dimension: Dimension) -> Draft:
        dimension.write(draft := self.draft.copy(), 2 * dimension.read(self.draft) + (self.unit == 1))
        return draft

    def _tried(self, dimension: Dimension) -> Dimension | None:
        """With its growth, if the baseline lets it grow."""
        if (elements := self._output_of(draft := self._grown(dimension))) is None:
            return None
        power = math.log(max(elements, 1) / self._output_elements, dimension.read(draft) / dimension.read(self.draft))
        return replace(dimension, growth=max(round(power), 1) if power > 0 else 0)

    def _has_effect(self, dimension: Dimension) -> bool:
        """False where the operator's `fit` works those places out from others."""
        grown, usual = self._finished(self._grown(dimension)), self._finished(self.draft.copy())
        return grown is not None and usual is not None and grown.given != usual.given


def _fit(draft: Draft, name: str, fitted: object) -> None:
    """A tuple is a tensor's shape, and a list of tuples those of a list's tensors."""
    if isinstance(fitted, tuple):
        draft.update_tensor(Slot(name), shape=fitted)
    elif isinstance(fitted, list) and fitted and isinstance(fitted[0], tuple):
        for at, shape in enumerate(fitted):
            draft.update_tensor(Slot(name, at), shape=shape)
    elif name in draft.operator.parameters and draft[Slot(name)] != fitted:
        draft[Slot(name)] = fitted


def _resized(draft: Draft, dimensions: Sequence[Dimension], sizes: Sequence[int]) -> Draft:
    """Both come in rising order, which keeps any size that had to fit in another."""
    resized = draft.copy()
    for dimension, size in zip(dimensions, sizes, strict=True):
        dimension.write(resized, size)
    return resized


def _unpinned(draft: Draft) -> Draft:
    """With values to be drawn anew where the case spells them out, unless they describe the call."""
    unpinned, operator = draft.copy(), draft.operator
    try:
        domains = operator.rule.values(draft.named())
    except (Unjudgeable, IndexError, AttributeError):
        return unpinned
    for slot, spec in draft.tensors().items():
        has_domain = slot.parameter in domains or str(slot) in domains
        is_data = slot.parameter not in operator.constrained and (spec.dtype.is_float or operator.is_pointwise)
        if spec.values is not None and (has_domain or is_data or spec.dtype.name == "b8"):
            unpinned[slot] = TensorSpec(spec.shape, spec.dtype)
    return unpinned
