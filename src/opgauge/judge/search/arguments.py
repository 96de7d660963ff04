"""Changes to a call's other arguments: numbers, flags, axes, optional tensors and the lengths of lists.

The values to try come from each parameter's type in the schema, and from its name, which ATen uses consistently.
Numbers are ones that bfloat16 holds exactly, so that no answer depends on how a kernel rounds its arguments.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any

from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft, Option, Slot
from opgauge.judge.search.sizes import equal_sizes, loose_numbers
from opgauge.ops.rule import Accuracy, Fit
from opgauge.records.arguments import GENERATOR, Constant, Dtype, TensorSpec, value_text

# These say how a call is carried out and not what it computes, or belong to another argument's data.
_LEFT_ALONE = re.compile(
    r"non_blocking|pin_memory|sparse\w*|unsafe|implicit|return_debug_mask|check_errors|assume_unique|dropout\w*|"
    r"\w*is_result|scales(_[dhw])?|scale_factors|max_[qk]|weight_stride0|storage_offset|benchmark|deterministic|_\w+"
)
AXIS = re.compile(r"dim[012]?|dims|axis")
_BY_NAME: dict[str, tuple[Any, ...]] = {
    r"reduction|\w*mode|normalization": (0, 1, 2),
    r"eps|epsilon": (1e-12, 1e-3, 0.25),
    r"momentum|exponential_average_factor": (0.0, 0.25, 1.0),
    r"ord|p": (0.0, 0.25, 1.0, 2.0, 3.0, math.inf, -math.inf),
    r"threshold": (0, 1, -1, 0.5, 5),
    r"correction": (0, 1, 2),
    r"scale": (0.25, 1.0, -0.5, 2.0),
    r"ignore_index": (-100, 0, 1),
    r"padding_idx": (-1, 0, 1),
    r"groups?": (1, 2, 3),
    r"divisor_override": (1, 3),
    r"exponent": (0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5),
    r"value|fill_value": (0, 2, -1.5, -math.inf, 2**24 + 1),
}
_STRINGS = {
    "approximate": ("none", "tanh"),
    "rounding_mode": ("trunc", "floor"),
    "reduce": ("sum", "prod", "mean", "amax", "amin", "add", "multiply"),
    "side": ("left", "right"),
}
# 65,536 is a usual loss scale, and the first power of two that float16 cannot hold.
_NUMBERS = (0, 1, 2, -1, -3, 0.5, -1.5, 65536)
_WINDOWS = {"stride": (1, 2, 3), "dilation": (1, 2), "kernel_size": (1, 2, 3), "padding": (0, 1, 2)}
_WINDOWS |= {"output_padding": (0, 1), "pad": (0, 2, -1), "shifts": (0, 1, -2, 1001), "repeats": (1, 2, 3)}
# A plan that is cached under a rounded scalar is wrong for one that is this near.
NEARBY = 1 + 2**-7
ROOMY = 19
_COUNTS = ("k", "length", "num_samples")
_COUNTS_IN_SIZES = ((33, 70), (70, 70), (257, 1025), (1025, 5003))
LIST_LENGTHS = (1, 2, 9, 70)


class NewTensor(Enum):
    """The value of a change that puts a tensor where the base has none."""

    FOR_NONE = "is given"
    FOR_NUMBER = "is a tensor"


def argument_options(base: Base) -> Iterator[Option]:
    for name, kind in base.operator.types.items():
        if _LEFT_ALONE.fullmatch(name):
            continue
        usual = base.draft[Slot(name)]
        if type(usual) is TensorSpec or (usual is None and kind == "Optional[Tensor]"):
            yield from ((change,) for change in _tensor_changes(base, name, kind))
        elif kind == "List[Tensor]":
            yield from ((_listed(name, length),) for length in LIST_LENGTHS if name == "tensors")
        elif not (base.is_pinned and "int" in kind):
            tried = {value_text(each): each for each in _values(base, name, kind, usual)}
            if name in base.size_parameters and name not in _WINDOWS:
                tried = {text: each for text, each in tried.items() if each is None or name in ("k", "groups")}
            tried.pop(value_text(usual), None)
            yield from (_with_room(base, _set(name, value)) for value in tried.values())
            yield from [(_as_tensor(name),)] if kind == "Tensor" and base.operator.is_pointwise else []
    optional = [name for name, kind in base.operator.types.items() if kind == "Optional[Tensor]"]
    if len(optional) > 1:
        yield tuple(_set(name, None) for name in optional if base.draft[Slot(name)] is not None)
        yield tuple(each for name in optional if base.draft[Slot(name)] is None for each in _given(base, name)[:1])


def variant_options(base: Base) -> Iterator[Option]:
    for text, variant in base.operator.variants.items():
        yield (Change(Aspect.SHAPE, text, text, partial(_vary, variant)),)


def _with_room(base: Base, change: Change) -> Option:
    """The change, with whatever else the baseline needs before it accepts it. Empty if nothing helps.

    A mean of bags takes no weights, and the `k` of `topk` must fit the axis that is chosen.
    """
    optional = (name for name, kind in base.operator.types.items() if kind == "Optional[Tensor]")
    options = [(change,), *((change, _set(name, None)) for name in optional if base.draft[Slot(name)] is not None)]
    if AXIS.fullmatch(change.subject):
        options.append((change, *(each.change(ROOMY) for each in base.dimensions if each.read(base.draft) < ROOMY)))
    return next((each for each in options if base.accepts(base.build(each))), ())


def with_fitting_numbers(base: Base, option: Option) -> Option:
    """Another rank, with whatever else the baseline needs before it accepts it. Empty if nothing helps.

    The recorded axis may be gone, and the `k` of `topk` cannot be more than 1 for a scalar.
    """
    given = {name: value for name, value in base.draft.given.items() if "int" in base.operator.types.get(name, "")}
    axes = [
        _set(name, [-1] if isinstance(value, list) else -1) for name, value in given.items() if AXIS.fullmatch(name)
    ]
    counts = [_set(name, 1) for name, value in given.items() if type(value) is int and value > 1]
    counts = [each for each in counts if not AXIS.fullmatch(each.subject)]
    options = [option, (*option, *axes), *((*option, *axes, count) for count in counts)]
    return next((each for each in options if base.accepts(base.build(each))), ())


def padded_windows(base: Base) -> Iterator[Option]:
    """For an operator that slides a window, each small size of it with each stride over 1, and with padding."""
    names = ("kernel_size", "stride", "padding")
    if all(base.operator.types.get(name) == "List[int]" for name in names):
        count = len(usual) if isinstance(usual := base.draft[Slot("kernel_size")], list) else 1
        for numbers in itertools.product((2, 3), (2, 3), (1,)):
            yield tuple(_set(name, [number] * count) for name, number in zip(names, numbers, strict=True))


def large_counts(base: Base, longest: int) -> Iterator[Option]:
    """A count past a warp, past a block, and of everything there is, on a dimension that has room for it."""
    for name in (name for name in _COUNTS if base.operator.types.get(name) == "int"):
        for dimension, (count, size) in itertools.product(base.dimensions, _COUNTS_IN_SIZES):
            option = (dimension.change(size), _set(name, count))
            yield from [option] if size <= longest and base.accepts(base.build(option)) else []


def recorded_numbers(base: Base) -> Option:
    """The large numbers that the base had to lower, such as the `k` of `topk`, as they were recorded."""
    recorded = Draft.of(base.operator, base.recorded)
    lowered = (slot for slot in loose_numbers(recorded, equal_sizes(recorded)) if base.draft[slot] != recorded[slot])
    return tuple(_set(slot.parameter, recorded[Slot(slot.parameter)]) for slot in lowered)


def _values(base: Base, name: str, kind: str, usual: Any) -> Iterator[Any]:
    if kind.startswith("Optional["):
        kind = kind.removeprefix("Optional[")[:-1]
        yield from [None] if kind not in ("Device", "Layout") else []
    named = next((values for pattern, values in _BY_NAME.items() if re.fullmatch(pattern, name)), None)
    match kind:
        case "bool":
            yield from (False, True)
        case "flag":
            # ONNX has no booleans.
            yield from (0, 1)
        case "List[bool]":
            flips = ([each != (at == flipped) for at, each in enumerate(usual)] for flipped in range(len(usual)))
            singles = ([at == only for at in range(len(usual))] for only in range(len(usual)))
            yield from filter(any, (*flips, *singles, [True] * len(usual)))
        case "str":
            yield from _STRINGS.get(name, ())
        case "ScalarType":
            yield from (Dtype.f32, Dtype.bf16, Dtype.f16, Dtype.i64, Dtype.b8)
        case "Generator":
            yield GENERATOR
        case "MemoryFormat":
            yield from map(Constant, ("contiguous_format", "channels_last"))
        case "int" | "List[int]" if AXIS.fullmatch(name):
            yield from _axes(base.draft.rank, as_list=kind != "int")
        case "int":
            near = (usual - 1, usual + 1) if type(usual) is int and abs(usual) < 2**31 else ()
            yield from (each for each in named or (*near, 0, 1, 2, 5, -1, -3, 100) if type(each) is int)
        case "List[int]" if name in _WINDOWS and isinstance(usual, list):
            count, choices = len(usual) or 2, _WINDOWS[name]
            # A list of one number stands for every dimension.
            yield [choices[1]]
            yield from ([each] * count for each in choices)
            yield from ([choices[(at + start) % len(choices)] for at in range(count)] for start in (0, 1))
        case "float" | "number" | "Tensor":
            yield from (float(each) if kind == "float" else each for each in named or _NUMBERS)
            is_smooth = base.operator.rule.accuracy in (Accuracy.ROUNDED, Accuracy.SUM) and name != "exponent"
            if is_smooth and type(usual) in (int, float) and usual:
                yield usual * NEARBY


def _axes(rank: int, *, as_list: bool) -> Iterator[Any]:
    singles = [*range(rank + 1), -1, -2, -rank]
    if not as_list:
        yield from singles
        return
    yield from ([axis] for axis in singles)
    yield from ([], list(range(rank)), [0, -1], [-1, 0], [-2, -1], [0, 1], list(range(1, rank)), [0, *range(2, rank)])
    yield list(reversed(range(rank)))


def _tensor_changes(base: Base, name: str, kind: str) -> Iterator[Change]:
    if base.draft[Slot(name)] is None:
        yield from _given(base, name)
    elif kind == "Optional[Tensor]":
        yield _set(name, None)
    elif name == "other" and base.operator.is_pointwise:
        # The dispatcher hands a kernel the 2 of `x * 2` as a plain number.
        yield from (_set(name, number) for number in (2, -1.5, 65536))


def _given(base: Base, name: str) -> list[Change]:
    """An optional tensor that the recorded call leaves out, in each shape that the baseline accepts."""
    first = next((slot for slot, spec in base.draft.drawn().items() if spec.dtype.is_float), None)
    if first is None or base.is_pinned or not (base.operator.fit or base.operator.checks_shapes):
        return []

    def give(axis: int | None, draft: Draft) -> None:
        like = draft[first]
        draft[Slot(name)] = TensorSpec(like.shape if axis is None else like.shape[axis:][:1], like.dtype)

    axes = [None] if base.operator.fit else [None, *range(len(base.draft[first].shape))]
    changes = [_new_tensor(name, NewTensor.FOR_NONE, partial(give, axis)) for axis in axes]
    # With `fit`, it may be valid only together with another, as running_mean is with running_var.
    return [each for each in changes if base.operator.fit or base.accepts(base.build([each]))][:1]


def _as_tensor(name: str) -> Change:
    def apply(draft: Draft) -> None:
        for like in list(draft.drawn().values())[:1]:
            draft[Slot(name)] = TensorSpec(like.shape, like.dtype)

    return _new_tensor(name, NewTensor.FOR_NUMBER, apply)


def _new_tensor(name: str, kind: NewTensor, apply: Callable[[Draft], None]) -> Change:
    return Change(Aspect.ARGUMENT, name, f"{name} {kind.value}", apply, kind)


def _set(name: str, value: Any) -> Change:
    text = f"{name} is {'given' if value == GENERATOR else value_text(value)}"
    return Change(Aspect.ARGUMENT, name, text, lambda draft: draft.given.update({name: value}), value)


def _listed(name: str, length: int) -> Change:
    def repeat(draft: Draft) -> None:
        draft.given[name] = (draft.given[name] * length)[:length]

    return Change(Aspect.SHAPE, name, f"{name} has {length} member{'s' * (length > 1)}", repeat)


def _vary(variant: Fit, draft: Draft) -> None:
    for name, value in variant(draft.named()).items():
        if isinstance(value, tuple):
            draft.update_tensor(Slot(name), shape=value)
        else:
            draft.given[name] = value
