"""Resizes a recorded case without knowing its operator.

Sizes that were equal stay equal, which is all that most operators ask. For the others, such as pooling,
each later candidate changes fewer dimensions, and the baseline shows which one is valid.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from opgauge.records.arguments import Arguments, TensorSpec

# By the rank of the tensor: sizes that fill no vector, warp or block evenly.
_ODD_SIZES = {1: (333, 37), 2: (67, 37, 43, 19), 3: (19, 11, 37, 13, 17)}
_ODD_SIZES_BEYOND = (11, 7, 13, 17, 19, 23)
# A smaller number is as likely to be an axis, a stride or a kernel's size.
LARGEST_PLAIN_NUMBER = 5
SMALLEST_BATCH = 3
MAX_SMALL_ELEMENTS = 2**22
HUGE_ELEMENTS = 2**31
MOST_SIZES_TRIED = 5


def small_versions(
    recorded: Arguments, *, first: int | None = None, last: int | None = None, tries_subsets: bool = False
) -> Iterator[Arguments]:
    """With odd sizes; the largest tensor's `first` or `last` size, if given, is set to that."""
    main = _main_shape(recorded)
    every = [size for spec in recorded.tensors() for size in spec.shape]
    leading = [size for spec in recorded.tensors() for size in spec.shape[:2]]
    odd_sizes = _ODD_SIZES.get(len(main), _ODD_SIZES_BEYOND)
    wanted = {size: to for size, to in zip((*main[:1], *main[-1:]), (first, last), strict=False) if to is not None}
    batch = (SMALLEST_BATCH,) if len(every) > 1 else odd_sizes
    maps: list[dict[int, int]] = []
    for sizes, targets in ((every, odd_sizes), (leading, odd_sizes), (main[:1], batch), ((), odd_sizes)):
        large = sorted({size for size in sizes if size > LARGEST_PLAIN_NUMBER})
        # The order of sizes is kept, since one may have to fit in another.
        odd = sorted(targets[i % len(targets)] for i in range(len(large)))
        maps.append(dict(zip(large, odd, strict=True)))
    maps[1:1] = size_maps(every, odd_sizes) if tries_subsets else ()
    seen = []
    for each in maps:
        version = _resized(recorded, each | wanted)
        if version not in seen and sum(spec.numel for spec in version.tensors()) <= MAX_SMALL_ELEMENTS:
            seen.append(version)
            yield version


def size_maps(sizes: Iterable[int], odd_sizes: Sequence[int]) -> Iterator[dict[int, int]]:
    """Ways to lower some of the large sizes and keep the others, those that lower the most first.

    A definition's sizes may be tied to its weights, or be multiples of each other. A common divisor keeps such ratios.
    """
    large = sorted({size for size in sizes if size > max(odd_sizes)}, reverse=True)[:MOST_SIZES_TRIED]
    for count in range(len(large), 0, -1):
        for lowered in itertools.combinations(large, count):
            odd = sorted((odd_sizes[at % len(odd_sizes)] for at in range(count)), reverse=True)
            yield dict(zip(lowered, odd, strict=True))
            if (divisor := math.gcd(*lowered, 1 << max(min(lowered).bit_length() - 5, 0))) > 1:
                yield {size: size // divisor for size in lowered}
            if count == 1:
                yield {lowered[0]: SMALLEST_BATCH}


def huge_versions(recorded: Arguments) -> Iterator[Arguments]:
    """With one size of a small version raised until the largest tensor has just over 2^31 elements."""
    for small in small_versions(recorded):
        main = _main_shape(small)
        for size in [size for size in main if size > LARGEST_PLAIN_NUMBER and main.count(size) == 1][:1]:
            others = max(spec.numel for spec in small.tensors()) // size
            version = _resized(small, {size: HUGE_ELEMENTS // others + 1})
            if max(spec.numel for spec in version.tensors()) < 2 * HUGE_ELEMENTS:
                yield version


def _main_shape(arguments: Arguments) -> tuple[int, ...]:
    return max(arguments.tensors(), key=lambda spec: spec.numel).shape


def _resized(arguments: Arguments, sizes: Mapping[int, int]) -> Arguments:
    """Contiguous, with each size replaced in shapes, and in the numbers that repeat it."""

    def resized(value: Any) -> Any:
        if isinstance(value, TensorSpec) and value.values is None:
            return replace(value, shape=tuple(sizes.get(size, size) for size in value.shape), stride=None)
        return sizes.get(value, value) if type(value) is int and value > LARGEST_PLAIN_NUMBER else value

    # Keywords are attributes and options, whose numbers are no sizes.
    return Arguments(arguments.map(resized).positional, arguments.keyword)
