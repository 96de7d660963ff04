"""Changes to how a call's tensors lie in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft, Option, Slot, strides_in_order
from opgauge.judge.search.tensors import MOST_TENSORS, Shape
from opgauge.records.arguments import TensorSpec, contiguous_strides

_WRITTEN_UNDECLARED = ("running_mean", "running_var")


@dataclass(frozen=True)
class Layout:
    """One way to lay a tensor out. `meaning` completes a sentence that starts with the tensor's name."""

    meaning: str
    strides: Callable[[TensorSpec], Shape]
    # Elements of storage before the tensor.
    offset: int = 0


def _by_shape(meaning: str, strides: Callable[[Shape], Shape]) -> Layout:
    return Layout(meaning, lambda spec: strides(spec.shape))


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


def _channels_last(shape: Shape) -> Shape:
    return strides_in_order(shape, [0, *range(2, len(shape)), 1]) if len(shape) > 2 else contiguous_strides(shape)


TRANSPOSED = _by_shape("is transposed", lambda shape: _swapped(shape, -2, -1))
CHANNELS_LAST = _by_shape("is channels-last", _channels_last)
ODD_PITCH = _by_shape("has a row pitch that is padded by 3", lambda shape: _padded(shape, 3))
MISALIGNED = Layout("is misaligned by one element", lambda spec: spec.strides, offset=1)
ODD_STRIDE = Layout(
    "has an odd stride on a dimension of 1",
    lambda spec: tuple(7919 if size == 1 else step for size, step in zip(spec.shape, spec.strides, strict=True)),
)
_LAYOUTS = (
    _by_shape("is contiguous", contiguous_strides),
    TRANSPOSED,
    _by_shape("has its outer dimensions swapped", lambda shape: _swapped(shape, -3, -2)),
    _by_shape("has its dimensions in reverse order", lambda shape: contiguous_strides(shape[::-1])[::-1]),
    CHANNELS_LAST,
    _by_shape("takes every other element", lambda shape: tuple(2 * step for step in contiguous_strides(shape))),
    ODD_PITCH,
    _by_shape("has a row pitch that is padded by 16", lambda shape: _padded(shape, 16)),
    _by_shape("has gaps along its first dimension", lambda shape: _with(shape, 0, lambda step: 2 * step)),
    _by_shape("has a stride of 0 in its first dimension", lambda shape: _with(shape, 0, lambda _: 0)),
    _by_shape(
        "has a stride of 0 in its last dimension", lambda shape: (*contiguous_strides(shape[:-1]), 0)[: len(shape)]
    ),
    _by_shape("has strides that are all 0", lambda shape: (0,) * len(shape)),
    MISALIGNED,
)


def layout_change(slot: Slot, layout: Layout) -> Change:
    def apply(draft: Draft) -> None:
        if type(spec := draft[slot]) is TensorSpec and _may_have(draft, slot, layout):
            strides = layout.strides(spec)
            stride = None if strides == contiguous_strides(spec.shape) else strides
            draft.update_tensor(slot, stride=stride, offset=layout.offset if spec.numel else 0)

    return Change(Aspect.LAYOUT, str(slot), f"{slot} {layout.meaning}", apply, layout)


def _may_have(draft: Draft, slot: Slot, layout: Layout) -> bool:
    rule, strides = draft.operator.rule, layout.strides(draft[slot])
    if 0 in strides and slot.parameter in (*draft.operator.writes, *_WRITTEN_UNDECLARED):
        return False
    if rule.takes_any_strides or slot.parameter in rule.strided:
        return True
    is_outer = strides[-1:] == (1,) and sorted(strides) != list(strides) and 0 not in strides and not layout.offset
    return rule.takes_outer_strides and is_outer


def layout_options(base: Base) -> Iterator[Option]:
    """Each layout for each tensor by itself, and for all of them."""
    if (usual := base.build([])) is None:
        return
    for layout in _LAYOUTS:
        changes = [layout_change(slot, layout) for slot in list(base.draft.drawn())[: 2 * MOST_TENSORS]]
        effective = [
            each for each in changes if str((base.build([each]) or usual).arguments()) != str(usual.arguments())
        ]
        yield from ((each,) for each in effective)
        yield from [tuple(effective)] if len(effective) > 1 else []
