"""The menu of a search: every change that can be made to a base, and the combinations that must be tried."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opgauge.judge.inputs.fills import Trait
from opgauge.judge.search import layouts, tensors
from opgauge.judge.search.arguments import (
    AXIS,
    NewTensor,
    argument_options,
    large_counts,
    padded_windows,
    recorded_numbers,
    variant_options,
)
from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Option, Slot
from opgauge.records.arguments import Dtype
from opgauge.runtimes.runtime import Runtime

# An operator whose sizes cannot be told apart may do work that grows with the square of one.
LONGEST_UNKNOWN = 1025
_BESIDE_VECTORS = (layouts.MISALIGNED, layouts.ODD_PITCH)


@dataclass(frozen=True)
class Menu:
    """The options for each aspect of a call. `crossings` are pairs of them that chance would seldom bring together."""

    options: dict[Aspect, list[Option]]
    crossings: list[Option]


def menu_for(base: Base, runtime: Runtime) -> Menu:
    operator = base.operator
    barred = Trait.NONE if runtime.keeps_non_finite else Trait.NON_FINITE | Trait.EXTREME
    is_known = operator.is_stock and operator.has_known_shapes
    longest = base.reach.longest if is_known else min(base.reach.longest, LONGEST_UNKNOWN)
    variants = _accepted(base, variant_options(base))
    options = {
        Aspect.SIZE: list(tensors.size_options(base, longest)),
        Aspect.ARGUMENT: [*_accepted(base, argument_options(base)), *variants],
        Aspect.SHAPE: _accepted(base, tensors.shape_options(base)),
        Aspect.DTYPE: _accepted(base, tensors.dtype_options(base)),
        Aspect.LAYOUT: list(layouts.layout_options(base)),
        Aspect.VALUES: list(tensors.fill_options(base.draft, barred)),
    }
    crossings = [
        *_long_rows(base, options[Aspect.VALUES], longest),
        *_aligned_layouts(base, options[Aspect.LAYOUT]),
        *_arguments_with_values(base, options, barred),
        *_flags_with_sizes(base, options[Aspect.ARGUMENT]),
        *_arguments_with_layouts(base, options),
        *_axes_with_ranks(options),
        *large_counts(base, longest),
        *variants,
        *_as_recorded(base, options[Aspect.VALUES]),
        *((tensors.resize(base, dimension, longest),) for dimension in base.dimensions),
        *_fills_by_themselves(options[Aspect.VALUES]),
        # An epsilon may be a constant of the code, and then shows only where everything is small.
        *_widest_fills(options[Aspect.VALUES], Trait.SMALL),
        *(option for option in options[Aspect.SHAPE] if option[0].aspect is Aspect.RANK),
    ]
    return Menu({aspect: found for aspect, found in options.items() if found}, crossings)


def _accepted(base: Base, options: Iterable[Option]) -> list[Option]:
    """Without those that the baseline refuses by themselves, or that change nothing."""
    usual = base.build([])
    drafts = ((option, base.build(option)) for option in options)
    return [
        option for option, draft in drafts if draft and usual and draft.given != usual.given and base.accepts(draft)
    ]


def _fills_by_themselves(fills: list[Option]) -> Iterator[Option]:
    """Pairs of different fills, and the ends of a dtype's range, which another dtype or an empty tensor would hide."""
    for option in fills:
        if len({change.value for change in option}) > 1 or Trait.POINTWISE | Trait.EXTREME in option[0].value.traits:
            yield option


def _widest_fills(fills: list[Option], trait: Trait) -> list[Option]:
    """For each fill with this trait, its last option, which gives it to the most tensors."""
    return list({option[0].value: option for option in fills if trait in option[0].value.traits}.values())


def _long_rows(base: Base, fills: list[Option], longest: int) -> Iterator[Option]:
    """A dropped tail, a narrow accumulator or a masked block shows only with the right values on a long dimension."""
    widest = _widest_fills(fills, Trait.LONG_ROWS)
    sizes = [size for size in tensors.LONG_SIZES if size <= longest]
    for dimension in base.dimensions:
        owners = {str(place.slot) for place in dimension.places}
        # A sum runs over a dimension that the outputs lack, so there its length matters most.
        for size in sizes if dimension.growth == 0 else sizes[1:2] or sizes:
            for option in widest:
                if own := tuple(change for change in option if change.subject in owners):
                    yield tensors.resize(base, dimension, size), *own


def _aligned_layouts(base: Base, options: list[Option]) -> Iterator[Option]:
    """A vectorised path is chosen by the sizes, and may forget to look at the strides and the address."""
    if aligned := tensors.aligned(base):
        yield aligned
        yield from ((*aligned, *each) for each in options if len(each) == 1 and each[0].value in _BESIDE_VECTORS)
    if options:
        odd = [layouts.layout_change(slot, layouts.ODD_STRIDE) for slot in base.draft.drawn()]
        yield from ((tensors.resize(base, dimension, 1), *odd) for dimension in base.dimensions)


def _arguments_with_values(base: Base, options: dict[Aspect, list[Option]], barred: Trait) -> Iterator[Option]:
    """An argument or a dtype opens a branch of its own, with special values of its own."""
    for change, *others in (*options[Aspect.ARGUMENT], *options[Aspect.DTYPE]):
        if not others and (names := _telling_fills(base, change)) and (draft := base.build([change])):
            slots = [Slot(change.subject)] if change.value is NewTensor.FOR_NONE else list(draft.drawn())[:3]
            fair = {slot: tensors.fair_fills(draft, slot, barred=barred) for slot in slots}
            for name in names:
                fills = [tensors.fill_change(at, name, fair[at][name], barred) for at in slots if name in fair[at]]
                yield from [(change, *fills)] if name == "counting" else ((change, each) for each in fills)
                if name == "masked_start" and fills:
                    # It hides a whole block only on a long dimension, and with `is_causal` it would hide whole rows.
                    off = [each[0] for each in options[Aspect.ARGUMENT] if each[0].value is False]
                    longer = (tensors.resize(base, each, tensors.LONG_SIZES[0]) for each in base.dimensions)
                    yield from ((size, change, *off, *fills) for size in longer)


def _telling_fills(base: Base, change: Change) -> tuple[str, ...]:
    if change.aspect is Aspect.DTYPE:
        # The range of float16 is narrow, and so is a float's for integers.
        return {Dtype.f16: ("outlier", "offset"), Dtype.i64: ("past_2_53",)}.get(change.value, ())
    if change.value is NewTensor.FOR_NONE:
        return "masked_start", "masked_row", "masked_finite"
    if change.value is NewTensor.FOR_NUMBER:
        return "counting", "special", "nan"
    if change.subject in ("ignore_index", "padding_idx"):
        return ("ignored",)
    if isinstance(change.value, str):
        return "large", "huge", "small", "counting"
    if type(change.value) not in (int, float) or "int" in base.operator.types[change.subject]:
        return ()
    # A factor of 0 may mean that a tensor is not read. A large factor and an epsilon show on small values.
    return ("nan",) if change.value == 0 else ("small",) if change.value == 65536 or "eps" in change.subject else ()


def _arguments_with_layouts(base: Base, options: dict[Aspect, list[Option]]) -> Iterator[Option]:
    """A kernel's path for channels-last or transposed tensors is written apart, and may forget an argument."""
    if base.draft.rank < 2 or not options[Aspect.LAYOUT]:
        return
    kind = layouts.CHANNELS_LAST if base.draft.rank > 3 else layouts.TRANSPOSED
    layout = tuple(layouts.layout_change(slot, kind) for slot in base.draft.drawn())
    for _, own in itertools.groupby(options[Aspect.ARGUMENT], key=lambda option: option[0].subject):
        yield from ((*option, *layout) for option in list(own)[-2:])


def _axes_with_ranks(options: dict[Aspect, list[Option]]) -> Iterator[Option]:
    """On the recorded rank, an axis may have no other value that means anything else."""
    higher = [option for option in options[Aspect.SHAPE] if option[0].aspect is Aspect.RANK][:1]
    axes = [each for each in options[Aspect.ARGUMENT] if AXIS.fullmatch(each[0].subject) and each[0].value in (0, [0])]
    yield from ((*rank, *axis) for rank, axis in itertools.product(higher, axes))


def _as_recorded(base: Base, fills: list[Option]) -> Iterator[Option]:
    """A kernel that is tuned to the recorded call may have a path for just its sizes, which a small base misses."""
    if not base.dimensions:
        return
    longest = max(base.dimensions, key=lambda each: each.recorded)
    numbers = recorded_numbers(base)
    restored = (tensors.resize(base, longest, longest.recorded), *numbers)
    is_new = bool(numbers) or longest.recorded > LONGEST_UNKNOWN
    if is_new and longest.recorded <= base.reach.longest and base.accepts(base.build(restored)):
        yield from ((*restored, *option) for option in _widest_fills(fills, Trait.LONG_ROWS))


def _flags_with_sizes(base: Base, arguments: list[Option]) -> Iterator[Option]:
    """A flag such as `is_causal` or `ceil_mode` matters where sizes are unequal, or uneven for the stride."""
    flags = [option for option in arguments if option[0].value is True]
    for flag, dimension in itertools.product(flags, base.dimensions):
        yield *flag, tensors.resize(base, dimension, 70)
    strides = [option for option in arguments if option[0].subject == "stride"]
    yield from ((*flag, *stride) for flag, stride in itertools.product(flags, strides))
    # Whether the last window starts in the padding depends on its size and its stride, and on the remainder by that.
    for flag, windows, more in itertools.product(flags, padded_windows(base), range(3)):
        yield *flag, *windows, *tensors.lengthened(base, more)
