"""Changes to a call's tensors: their sizes, ranks, broadcasting, dtypes, layouts and values."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from opgauge.judge.inputs.fills import Fill, Trait, fills_for
from opgauge.judge.inputs.values import torch_dtype
from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft, Option, Slot, strides_in_order
from opgauge.judge.search.sizes import Dimension
from opgauge.ops.domains import Between, Domain, Index, Nonzero, Positive, Signed, Tied
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy
from opgauge.records.arguments import Dtype, TensorSpec, contiguous_strides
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
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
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
    large = [each for each in base.dimensions if each.read(base.draft) > 5]
    return tuple(resize(base, each, -(-each.read(base.draft) // ALIGNED) * ALIGNED) for each in large)


def shape_options(base: Base) -> Iterator[Option]:
    """Other ranks, and tensors that broadcast."""
    tensors, operator = base.draft.drawn(), base.operator
    is_uniform = len({spec.shape for spec in tensors.values()}) == 1
    if base.is_pinned or not (operator.checks_shapes or operator.fit or is_uniform):
        return
    rank = max((len(spec.shape) for spec in tensors.values()), default=0)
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
    yield from ((each,) for each in reranked.values())
    if len(tensors) < 2 or not operator.checks_shapes:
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
    if len(slots) > 1 and operator.promotes_dtypes and (operator.checks_shapes or operator.fit):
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


def _padded(shape: Shape, padding: int) -> Shape:
    return contiguous_strides((*shape[:-1], shape[-1] + padding)) if shape else ()


def _with(shape: Shape, axis: int, step: Callable[[int], int]) -> Shape:
    strides = list(contiguous_strides(shape))
    if -len(shape) <= axis < len(shape):
        strides[axis] = step(strides[axis])
    return tuple(strides)


def _swapped(shape: Shape, first: int, second: int) -> Shape:
    order = list(range(len(shape)))
    if len(shape) >= -min(first, second):
        order[first], order[second] = order[second], order[first]
    return strides_in_order(shape, order)


LAYOUTS: dict[str, Callable[[Shape], Shape]] = {
    "is contiguous": contiguous_strides,
    "is transposed": lambda shape: _swapped(shape, -2, -1),
    "has its outer dimensions swapped": lambda shape: _swapped(shape, -3, -2),
    "has its dimensions in reverse order": lambda shape: strides_in_order(shape, list(range(len(shape)))[::-1]),
    "is channels-last": lambda shape: (
        strides_in_order(shape, [0, *range(2, len(shape)), 1]) if len(shape) > 2 else contiguous_strides(shape)
    ),
    "takes every other element": lambda shape: tuple(2 * step for step in contiguous_strides(shape)),
    "has a row pitch that is padded by 3": lambda shape: _padded(shape, 3),
    "has a row pitch that is padded by 16": lambda shape: _padded(shape, 16),
    "has gaps along its first dimension": lambda shape: _with(shape, 0, lambda step: 2 * step),
    "has a stride of 0 in its first dimension": lambda shape: _with(shape, 0, lambda _: 0),
    "has a stride of 0 in its last dimension": lambda shape: (*contiguous_strides(shape[:-1]), 0)[: len(shape)],
    "has strides that are all 0": lambda shape: (0,) * len(shape),
}
ODD_STRIDE = "has an odd stride on a dimension of 1"
MISALIGNED = "is misaligned by one element"


def layout_change(slot: Slot, text: str) -> Change:
    def apply(draft: Draft) -> None:
        spec, rule = draft[slot], draft.operator.rule
        if type(spec) is not TensorSpec:
            return
        if text == MISALIGNED:
            draft.update_tensor(slot, offset=1 if rule.takes_any_strides and spec.numel else 0)
            return
        if text == ODD_STRIDE:
            strides = tuple(7919 if size == 1 else step for size, step in zip(spec.shape, spec.strides, strict=True))
        else:
            strides = LAYOUTS[text](spec.shape)
        if 0 in strides and slot.parameter in (*draft.operator.writes, *_WRITTEN_UNDECLARED):
            return
        if rule.takes_any_strides or (strides[-1:] == (1,) and sorted(strides) != list(strides) and 0 not in strides):
            draft.update_tensor(slot, stride=None if strides == contiguous_strides(spec.shape) else strides)

    return Change(Aspect.LAYOUT, str(slot), f"{slot} {text}", apply)


def layout_options(base: Base) -> Iterator[Option]:
    """Each layout for each tensor by itself, and for all of them."""
    rule, slots = base.operator.rule, list(base.draft.drawn())
    if not (rule.takes_any_strides or rule.takes_outer_strides) or (usual := base.build([])) is None:
        return
    for text in (*LAYOUTS, MISALIGNED):
        changes = [layout_change(slot, text) for slot in slots[: 2 * MOST_TENSORS]]
        effective = [
            each for each in changes if str((base.build([each]) or usual).arguments()) != str(usual.arguments())
        ]
        yield from ((each,) for each in effective)
        yield from [tuple(effective)] if len(effective) > 1 else []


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
    if not isinstance(domain, Signed | Tied) and not (operator.is_pointwise and spec.dtype.is_float):
        # Outside such a domain the call means nothing, though a pointwise operator still has one right answer.
        keeps = isinstance(domain, Positive | Nonzero)
        fills = {name: fill for name, fill in fills.items() if keeps and Trait.SCALES in fill.traits}
    if isinstance(domain, Between) and not spec.dtype.is_float:
        return {}
    return {name: fill for name, fill in fills.items() if not fill.traits & barred}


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
