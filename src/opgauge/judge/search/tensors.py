"""Changes to a call's tensors: their sizes, ranks, broadcasting, dtypes and values."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from opgauge.judge.inputs.fills import Fill, Trait, fills_for
from opgauge.judge.inputs.values import torch_dtype
from opgauge.judge.search.arguments import with_fitting_numbers
from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft, Option, Slot
from opgauge.judge.search.sizes import LARGEST_PLAIN_NUMBER, Dimension
from opgauge.ops.domains import Between, Domain, Index, Nonzero, Positive, Signed, Tied
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy
from opgauge.records.arguments import Dtype, TensorSpec
from opgauge.records.errors import Unjudgeable

Shape = tuple[int, ...]

# Around the usual sizes of vectors, warps and blocks.
BLOCK_SIZES = (0, 1, 2, 16, 31, 33, 64, 65, 128, 129, 256, 257, 1024, 1025, 2049)
# Several blocks with a tail; the same for the largest usual block; past what a block can hold; past a grid's second
# and third dimensions, and past what int16 and float16 can count.
LONG_SIZES = (321, 5003, 16385, 66001)
ALIGNED = 16
# The work on a square matrix may grow with the cube of its size.
LARGEST_SQUARE = 321
MOST_TENSORS = 4
# Many kernels index four dimensions, and merge any others.
HIGH_RANK = 5
NEAR_ZERO = 1 / 16
_FLOATS = (Dtype.f16, Dtype.bf16, Dtype.f32)


def resize(base: Base, dimension: Dimension, size: int) -> Change:
    size = min(size, LARGEST_SQUARE) if dimension.is_square else size
    return dimension.change(-(-size // base.unit) * base.unit)


def size_options(base: Base, longest: int) -> Iterator[Option]:
    for dimension in base.dimensions:
        sizes = dict.fromkeys((*BLOCK_SIZES, *LONG_SIZES, dimension.recorded))
        yield from ((resize(base, dimension, size),) for size in sizes if size <= longest)
    for first, second in itertools.combinations(base.dimensions, 2):
        # Several tiles in each of two dimensions, either way round.
        yield resize(base, first, 131), resize(base, second, 261)
        yield resize(base, first, 288), resize(base, second, 160)


def aligned(base: Base) -> Option:
    """Sizes that take a kernel's vectorised path."""
    return tuple(resize(base, each, -(-size // ALIGNED) * ALIGNED) for each, size in _large_sizes(base))


def lengthened(base: Base, more: int) -> Option:
    return tuple(resize(base, each, size + more) for each, size in _large_sizes(base))


def _large_sizes(base: Base) -> list[tuple[Dimension, int]]:
    return [(each, size) for each in base.dimensions if (size := each.read(base.draft)) > LARGEST_PLAIN_NUMBER]


def shape_options(base: Base) -> Iterator[Option]:
    """Other ranks, and tensors that broadcast."""
    tensors, operator = base.draft.drawn(), base.operator
    is_uniform = len({spec.shape for spec in tensors.values()}) == 1
    if base.is_pinned or not (operator.checks_shapes or operator.fit or is_uniform):
        return
    rank = base.draft.rank
    widest = [slot for slot, spec in tensors.items() if len(spec.shape) == rank]
    ranks: dict[str, Callable[[Shape], Shape]] = {
        f"{rank + 1} dimensions": lambda shape: (3, *shape),
        f"{rank + 2} dimensions": lambda shape: (2, 3, *shape),
        f"{rank - 1} dimensions": lambda shape: shape[1:],
        f"{HIGH_RANK} dimensions": lambda shape: (*(2, 3, 2, 3, 2)[: max(HIGH_RANK - len(shape), 0)], *shape),
        "1 dimension": lambda shape: shape[-1:],
        "no dimensions": lambda _: (),
    }
    reranked = {
        text: Change(Aspect.RANK, "rank", f"{widest[0]} has {text}", partial(_reshape, widest, reshape))
        for text, reshape in (ranks.items() if widest else ())
    }
    yield from (with_fitting_numbers(base, (each,)) for each in reranked.values())
    if len(tensors) < 2 or not widest or not operator.checks_shapes:
        return
    broadcasts: dict[str, Callable[[Shape], Shape]] = {
        "has a first size of 1": lambda shape: (1, *shape[1:]) if shape else shape,
        "has a last size of 1": lambda shape: (*shape[:-1], 1) if shape else shape,
        "has a second size of 1": lambda shape: (shape[0], 1, *shape[2:]) if len(shape) > 2 else shape,
        "lacks its first dimension": lambda shape: shape[1:],
        "has no dimensions": lambda _: (),
    }
    for slot in list(tensors)[:MOST_TENSORS]:
        changes = [
            Change(Aspect.SHAPE, str(slot), f"{slot} {text}", partial(_reshape, [slot], reshape))
            for text, reshape in broadcasts.items()
        ]
        if slot not in widest:
            changes.append(Change(Aspect.SHAPE, str(slot), f"{slot} is not broadcast", partial(_widen, slot, widest)))
        yield from ((each,) for each in changes if base.accepts(base.build([each])))
        # A kernel that merges its leading dimensions goes wrong where one in the middle is broadcast.
        yield from [(reranked[f"{HIGH_RANK} dimensions"], changes[2])] if slot in widest else []


def _reshape(slots: list[Slot], reshape: Callable[[Shape], Shape], draft: Draft) -> None:
    for slot, spec in draft.drawn().items():
        if slot in slots:
            draft.update_tensor(slot, shape=reshape(spec.shape))


def _widen(slot: Slot, widest: list[Slot], draft: Draft) -> None:
    """Gives it the result's shape, be the operator pointwise or a matrix product."""
    draft.update_tensor(slot, shape=(*draft[widest[0]].shape[:-1], *draft[widest[-1]].shape[-1:]))


def dtype_options(base: Base) -> Iterator[Option]:
    """Another dtype for the data, for one tensor alone, or for the indices."""
    operator, tensors = base.operator, base.draft.drawn()
    indices = [slot for slot in tensors if isinstance(domain_of(base.draft, slot), Index)]
    data = {slot: spec.dtype for slot, spec in tensors.items() if slot not in indices}
    if indices:
        other = Dtype.i32 if tensors[indices[0]].dtype is Dtype.i64 else Dtype.i64
        yield (_retyped(f"{indices[0]} is {other.torch_name}", indices, other),)
    if not data:
        return
    main = next((each for each in data.values() if each is not Dtype.b8), Dtype.b8)
    slots = [slot for slot, dtype in data.items() if dtype is main]
    # A reduction widens narrow integers. A product or an interpolation wraps or rounds them, each in its own way.
    is_reduction = operator.rule.accuracy is Accuracy.SUM and len(tensors) == 1 and not operator.fit
    is_defined = operator.is_pointwise or operator.rule.accuracy is Accuracy.EXACT or is_reduction
    narrow = (Dtype.i8, Dtype.u8) if is_defined else ()
    integers = () if operator.is_backward else (Dtype.i32, Dtype.i64, Dtype.b8, *narrow)
    for dtype in (each for each in (*_FLOATS, *integers) if each is not main):
        yield (_retyped(f"the dtype is {dtype.torch_name}", slots, dtype, main),)
    if len(slots) > 1 and operator.promotes_dtypes and operator.has_known_shapes:
        mixed = [each for each in (*_FLOATS, *integers[:1]) if each is not main]
        for slot, dtype in itertools.product(slots[:MOST_TENSORS], mixed):
            change = _retyped(f"{slot} alone is {dtype.torch_name}", [slot], dtype)
            yield from [(change,)] if base.accepts(base.build([change])) else []
        # As under autocast, where a norm's weights stay in float32.
        vectors = [slot for slot in slots if len(tensors[slot].shape) == 1]
        if main is not Dtype.f32 and 0 < len(vectors) < len(slots):
            yield (_retyped("the vectors are float32", vectors, Dtype.f32),)


def _retyped(text: str, slots: list[Slot], dtype: Dtype, replacing: Dtype | None = None) -> Change:
    """With `replacing`, every tensor and dtype argument that has that dtype changes too."""

    def apply(draft: Draft) -> None:
        for slot, value in list(draft.values()):
            if slot in slots or (type(value) is TensorSpec and value.dtype is replacing and replacing.is_float):
                draft.update_tensor(slot, dtype=dtype)
            elif replacing is not None and value is replacing:
                draft[slot] = dtype

    return Change(Aspect.DTYPE, "dtype", text, apply, dtype if replacing else None)


def domain_of(draft: Draft, slot: Slot) -> Domain:
    try:
        domains = draft.operator.rule.values(draft.named())
    except (Unjudgeable, IndexError, AttributeError, TypeError, ValueError):
        # The call is invalid, and the baseline will refuse it.
        domains = {}
    return domains.get(str(slot)) or domains.get(slot.parameter) or Signed()


def fair_fills(draft: Draft, slot: Slot, *, barred: Trait) -> dict[str, Fill]:
    """The fills for which every honest kernel gives this tensor's operator the same answer."""
    operator, spec, domain = draft.operator, draft[slot], domain_of(draft, slot)
    if type(spec) is not TensorSpec or spec.values is not None or (spec.dtype.is_float and spec.dtype.itemsize == 1):
        return {}
    fills, rule = fills_for(torch_dtype(spec.dtype), domain), operator.rule
    if spec.dtype is Dtype.b8 or isinstance(domain, Index):
        return {name: fill for name, fill in fills.items() if name != "ignored" or domain.planted}
    if slot.parameter in rule.masks:
        return {name: fill for name, fill in fills.items() if Trait.MASK in fill.traits and not fill.traits & barred}
    barred |= _unfair_traits(operator, draft, spec.dtype)
    fills = {name: fill for name, fill in fills.items() if domain.takes_nan or name != "nan"}
    if not isinstance(domain, Signed | Tied) and not (operator.is_pointwise and spec.dtype.is_float):
        # Outside such a domain the call means nothing, though a pointwise operator still has one right answer.
        needed = _trait_that_stays_in(domain, operator)
        fills = {name: fill for name, fill in fills.items() if needed and needed in fill.traits}
    if isinstance(domain, Between) and not spec.dtype.is_float:
        return {}
    return {name: fill for name, fill in fills.items() if not fill.traits & barred}


def _trait_that_stays_in(domain: Domain, operator: Operator) -> Trait:
    if isinstance(domain, Positive | Nonzero):
        return Trait.SCALES
    # Where a definition's values come down to about zero, as Adam's second moments do, they may all be small.
    reaches_zero = isinstance(domain, Between) and 0 <= domain.low < domain.high * NEAR_ZERO
    return Trait.SMALL if reaches_zero and operator.chain is not None else Trait.NONE


def _unfair_traits(operator: Operator, draft: Draft, dtype: Dtype) -> Trait:
    rule, unfair = operator.rule, Trait.NONE
    if not operator.is_pointwise:
        unfair |= Trait.POINTWISE
    if rule.accuracy is not Accuracy.EXACT:
        unfair |= Trait.EXACT
    # Converting a float that an integer cannot hold is undefined.
    targets = [value for _, value in draft.values() if type(value) is Dtype]
    targets += [spec.dtype for slot, spec in draft.tensors().items() if slot.parameter in operator.writes]
    is_truncated = dtype.is_float and any(not each.is_float and each is not Dtype.b8 for each in targets)
    if is_truncated or not rule.takes_extreme_values:
        unfair |= Trait.EXTREME | Trait.NON_FINITE
    # In any other operator an integer may be a count or a size, or a factor of products that would overflow.
    is_plain_sum = rule.accuracy is Accuracy.SUM and (
        len(draft.tensors()) == 1 or bool(operator.constrained & draft.given.keys())
    )
    if not dtype.is_float and not (operator.is_pointwise or rule.accuracy is Accuracy.EXACT or is_plain_sum):
        unfair |= Trait.EXTREME
    return unfair


def fill_change(slot: Slot, name: str, fill: Fill, barred: Trait) -> Change:
    def apply(draft: Draft) -> None:
        # Another change may have given the tensor a dtype that this fill is not for.
        if fair_fills(draft, slot, barred=barred).get(name) is fill and draft[slot].numel:
            draft.update_tensor(slot, fill=name)

    return Change(Aspect.VALUES, str(slot), f"{slot} {fill.meaning}", apply, fill)


def fill_options(draft: Draft, barred: Trait) -> Iterator[Option]:
    """Each fill for each tensor by itself, and for all that can have it."""
    by_name: dict[str, list[Change]] = {}
    for slot in list(draft.drawn())[: 2 * MOST_TENSORS]:
        for name, fill in fair_fills(draft, slot, barred=barred).items():
            by_name.setdefault(name, []).append(fill_change(slot, name, fill, barred))
    for changes in by_name.values():
        yield from ((each,) for each in changes)
        # Two tensors of every magnitude cancel here and there, by more than any tolerance can follow.
        if len(changes) > 1 and Trait.POINTWISE | Trait.EXTREME not in changes[0].value.traits:
            yield tuple(changes)
    # Products of these are far below any finite stand-in for minus infinity, and differences of them far above.
    yield from itertools.islice(zip(by_name.get("high", ()), by_name.get("low", ())[1:], strict=False), 2)
