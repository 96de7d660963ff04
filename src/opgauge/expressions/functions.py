"""The functions that a WebGPU kernel's expressions may call, such as `numel` and `ceilDiv`.

As in JavaScript, arithmetic on a missing value gives NaN and not an error. A manifest computes its derived values for
every call, even those that only another rank has a use for.
"""

import math
from collections.abc import Callable
from typing import Any

from opgauge.expressions.limits import spend
from opgauge.expressions.values import Number, divide, is_missing, is_number, kind, negation, power, rounded, whole
from opgauge.records.webgpu_dtypes import STORAGE, storage_named


def _number(value: Any) -> float:
    if not (is_missing(value) or isinstance(value, int | float)):
        raise TypeError(f"expected a number, found {kind(value)}")
    return math.nan if is_missing(value) else float(whole(value))


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"expected a list, found {kind(value)}")
    spend(len(value))
    return list(value)


def _is_integer(value: Any) -> bool:
    return is_number(value) and isinstance(whole(value), int)


def _count(value: Any) -> int:
    if not _is_integer(value) or value < 0:
        raise ValueError("a count must be a whole number, 0 or more")
    spend(int(value))
    return int(value)


def _on_numbers(function: Callable[..., Number]) -> Callable[..., Number]:
    def call(*operands: Any) -> Number:
        numbers = list(map(_number, operands))
        return math.nan if any(map(math.isnan, numbers)) else whole(function(*numbers))

    return call


def _log2_ceil(number: Number) -> Number:
    return 0 if number <= 1 else rounded(math.ceil, math.log2(number))


def _wrapped(axis: Any, rank: Any) -> int | None:
    """The axis counted from the front. An axis past the rank wraps around."""
    return int(axis) % int(rank) if _is_integer(axis) and _is_integer(rank) and rank else None


def _numel(shape: Any) -> Number:
    return whole(math.prod(map(_number, _list(shape))))


def _dim(shape: Any, axis: Any) -> Any:
    at = _wrapped(axis, len(_list(shape)))
    return None if at is None else shape[at]


def _outer(shape: Any, axis: Any) -> Number:
    return _numel(shape[: _wrapped(axis, len(_list(shape))) or 0])


def _inner(shape: Any, axis: Any) -> Number:
    at = _wrapped(axis, len(_list(shape)))
    return _numel(shape if at is None else shape[at + 1 :])


def _position(value: Any, items: list[Any]) -> int:
    number = _number(value)
    return int(min(number, len(items))) if number > 0 else 0


def _checked_axis(axis: Any, rank: int) -> int:
    if not (_is_integer(axis) and -rank <= axis < rank):
        raise ValueError(f"a shape of rank {rank} has no such axis")
    return int(axis) % rank


def _move_axis(shape: Any, source: Any, target: Any) -> list[Any]:
    moved = _list(shape)
    moved.insert(_checked_axis(target, len(shape)), moved.pop(_checked_axis(source, len(shape))))
    return moved


def _permute_shape(shape: Any, axes: Any) -> list[Any]:
    rank = len(_list(shape))
    order = [_checked_axis(axis, rank) for axis in _list(axes)]
    if sorted(order) != list(range(rank)):
        raise ValueError("permuteShape takes each axis once")
    return [shape[axis] for axis in order]


def _sizes(shape: Any) -> list[Number]:
    return [whole(_number(size)) for size in _list(shape)]


def _broadcast_shape(first: Any, second: Any) -> list[Number]:
    first, second = _sizes(first), _sizes(second)
    rank = max(len(first), len(second))
    pairs = list(zip(*([1] * (rank - len(each)) + each for each in (first, second)), strict=True))
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        raise ValueError(f"the shapes {first[:16]} and {second[:16]} do not broadcast")
    return [other if one == 1 else one for one, other in pairs]


def _matmul_shape(left: Any, right: Any) -> list[Number]:
    left, right = _sizes(left), _sizes(right)
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ValueError(f"the shapes {left[:16]} and {right[:16]} cannot be multiplied")
    return [*_broadcast_shape(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else [])]


def _broadcastable(shape: Any, target: Any) -> bool:
    shape, target = _sizes(shape), _sizes(target)
    return len(shape) <= len(target) and all(
        size in (1, goal) for size, goal in zip(shape[::-1], target[::-1], strict=False)
    )


def _find_axis(axes: Any, axis: Any, rank: Any) -> int | None:
    wanted, listed = _wrapped(axis, rank), [_wrapped(each, rank) for each in _list(axes)]
    return listed.index(wanted) if wanted is not None and wanted in listed else None


def _axis_value(values: Any, axes: Any, axis: Any, rank: Any, otherwise: Any = None) -> Any:
    at = _find_axis(axes, axis, rank)
    return values[at] if at is not None and at < len(_list(values)) else otherwise


def _is_unique_int_list(items: Any, low: Any, high: Any, rank: Any = 0) -> bool:
    if not isinstance(items, list) or not all(map(_is_integer, [low, high, rank, *_list(items)])):
        return False
    distinct = {item % rank if rank else item for item in items}
    return low <= high and rank >= 0 and all(low <= item < high for item in items) and len(distinct) == len(items)


def _has(owner: Any, key: Any) -> bool:
    if isinstance(owner, list):
        return _is_integer(key) and 0 <= key < len(owner)
    return isinstance(owner, dict) and isinstance(key, str) and key in owner


def _pick(choices: Any, otherwise: Any = None) -> Any:
    for condition, value, *_ in map(_list, _list(choices)):
        if not negation(condition):
            return value
    return otherwise


def integer_range(*bounds: Any) -> list[Number]:
    """`range`, which only templates have. Its bounds need not be whole."""
    start, stop, step = map(_number, [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3])
    if step == 0:
        raise ValueError("the step of a range cannot be 0")
    steps = divide(stop - start, step)
    count = math.ceil(min(steps, 2**62)) if steps > 0 else 0
    # A number takes several times the memory of a character.
    spend(8 * count)
    return [whole(start + at * step) for at in range(count)]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": _on_numbers(lambda number: rounded(math.ceil, number)),
    "floor": _on_numbers(lambda number: rounded(math.floor, number)),
    "min": _on_numbers(lambda *numbers: min(numbers, default=math.inf)),
    "max": _on_numbers(lambda *numbers: max(numbers, default=-math.inf)),
    "pow": _on_numbers(power),
    "ceilDiv": _on_numbers(lambda top, bottom: rounded(math.ceil, divide(top, bottom))),
    "pow2ceil": _on_numbers(lambda number: power(2, _log2_ceil(number))),
    "log2ceil": _on_numbers(_log2_ceil),
    "numel": _numel,
    "dim": _dim,
    "rows": lambda shape, axis: whole(_outer(shape, axis) * _inner(shape, axis)),
    "outer": _outer,
    "inner": _inner,
    "prefix": lambda items, end: _list(items)[: _position(end, items)],
    "suffix": lambda items, start: _list(items)[_position(start, items) :],
    "fill": lambda value, count: [value] * _count(count),
    "moveAxis": _move_axis,
    "permuteShape": _permute_shape,
    "reversedAxes": lambda rank: integer_range(_count(rank))[::-1],
    "broadcastShape": _broadcast_shape,
    "matmulShape": _matmul_shape,
    "broadcastable": _broadcastable,
    "sameShape": lambda first, second: _sizes(first) == _sizes(second),
    "hasAxis": lambda axes, axis, rank: _find_axis(axes, axis, rank) is not None,
    "axisValue": _axis_value,
    "isUniqueIntList": _is_unique_int_list,
    "has": _has,
    "pick": _pick,
    "dtypeBytes": lambda dtype: STORAGE[storage_named(dtype)].itemsize,
    "onnxDtypeCode": lambda dtype: STORAGE[storage_named(dtype)].onnx_code,
}
