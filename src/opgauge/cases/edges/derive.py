"""Edge cases: which ones an operator gets, and their arguments. A worker tries them on the baseline first."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from opgauge.cases.edges.resize import huge_versions, small_versions
from opgauge.records.arguments import Arguments, Dtype, TensorSpec, contiguous_strides
from opgauge.records.definition import PARAMETERS
from opgauge.records.job import HUGE_EDGES

LAYOUTS = ("transposed", "sliced", "broadcast", "channels_last", "misaligned")
SIZES = ("odd_sizes", "long_rows", "empty")
VALUES = ("large_values", "small_values", "positive_mean", "negative_mean", "ties", "zeros", "non_finite")
DTYPES = {"float16": Dtype.f16, "bfloat16": Dtype.bf16, "float32": Dtype.f32}
# This is only for a definition whose reference is a module.
VARIED_PARAMETERS = "parameters"
EDGES = (*LAYOUTS, *SIZES, *VALUES, *DTYPES, *HUGE_EDGES, VARIED_PARAMETERS)
# Those that change where a tensor's elements lie.
STRIDED = (*LAYOUTS, "far_offsets")

# Just past 1,024, the commonest block size, and prime.
LONG_ROW = 1031


def edge_names(*, dtypes: bool, huge: bool) -> list[str]:
    return [*LAYOUTS, *SIZES, *VALUES, *(DTYPES if dtypes else ()), *(HUGE_EDGES if huge else ())]


def edge_arguments(
    name: str, recorded: Arguments, written: Sequence[int], *, is_defined: bool = False
) -> Iterator[Arguments]:
    """Candidates, the best first. `written` are the positions of arguments that the operator writes.

    A definition may allow no sizes but its own, so there the last candidate has those, however large they are.
    """
    if name == VARIED_PARAMETERS:
        for each in edge_arguments(VALUES[0], recorded, written, is_defined=True) if is_defined else ():
            yield Arguments(each.positional, each.keyword | {PARAMETERS: "varied"})
        return
    if name == "huge":
        yield from huge_versions(recorded)
        return
    sizes: dict[str, Any] = {"long_rows": {"last": LONG_ROW}, "empty": {"first": 0}}.get(name, {})
    versions = small_versions(recorded, **sizes, tries_subsets=is_defined)
    for small in itertools.chain(versions, [recorded] if is_defined and name in VALUES else []):
        changed = _changed(name, small, written)
        if name in (*VALUES, "misaligned") or changed != (recorded if name in SIZES else small):
            yield changed


def _changed(name: str, small: Arguments, written: Sequence[int]) -> Arguments:
    if name in DTYPES:
        main = next((spec.dtype for spec in small.tensors() if spec.dtype.is_float), None)

        def retyped(value: Any) -> Any:
            if isinstance(value, TensorSpec):
                return replace(value, dtype=retyped(value.dtype))
            return DTYPES[name] if main is not None and value is main else value

        return small.map(retyped)
    if name not in _STRIDES:
        return small

    def restrided(value: Any) -> Any:
        if not isinstance(value, TensorSpec) or value.values is not None:
            return value
        stride = _STRIDES[name](value.shape)
        return replace(value, stride=None if stride == contiguous_strides(value.shape) else stride)

    if name == "far_offsets":
        first = next(small.tensors())
        return small.map(lambda value: restrided(value) if value is first else value)
    changed = small.map(restrided)
    for position in written if name == "broadcast" else ():
        changed.positional[position] = small.positional[position]
    return changed


def _in_order(shape: tuple[int, ...], order: list[int]) -> tuple[int, ...]:
    """The strides of a tensor whose dimensions lie in memory in this order, outermost first."""
    steps = dict(zip(order, contiguous_strides(tuple(shape[dim] for dim in order)), strict=True))
    return tuple(steps[dim] for dim in range(len(shape)))


def _outermost(shape: tuple[int, ...], stride_for: Callable[[int], int]) -> tuple[int, ...]:
    """Contiguous, but for the first dimension that has more than one element."""
    strides = list(contiguous_strides(shape))
    for dim in [dim for dim, size in enumerate(shape) if size > 1][:1]:
        strides[dim] = stride_for(shape[dim])
    return tuple(strides)


_STRIDES: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "transposed": lambda shape: _in_order(shape, list(reversed(range(len(shape))))),
    "sliced": lambda shape: tuple(2 * step for step in contiguous_strides(tuple(size + 1 for size in shape))),
    "broadcast": lambda shape: _outermost(shape, lambda _: 0),
    "channels_last": lambda shape: _in_order(
        shape, [0, *range(2, len(shape)), 1] if len(shape) in (4, 5) else list(range(len(shape)))
    ),
    "far_offsets": lambda shape: _outermost(shape, lambda size: 2**31 // (size - 1) + 1),
}
