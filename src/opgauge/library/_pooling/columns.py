"""These helpers give each thread a few rows of one column of an image.

Neighbouring threads take neighbouring channels of a channels-last image, and otherwise neighbouring columns. So every
access of a warp is coalesced, whatever the image's width and alignment.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.hints import extent, hinted
from .._common.sizes import ceil_div

THREADS = 128
# A thread's loads are written out one by one, up to this many. Past it, the rows are a loop.
MOST_LOADS = 40


def batched(image: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns an image's shape and strides, with a batch of one if it has none."""
    missing = 4 - image.dim()
    return (1,) * missing + tuple(image.shape), (0,) * missing + image.stride()


def unspecialized(values: Sequence[int]) -> tuple[Any, ...]:
    """Returns hints of positive numbers that compile in nothing, not even a 1."""
    return tuple((2 * value + 1, tl.constexpr(1)) for value in values)


def strides_of(image: Tensor) -> tuple[Any, ...]:
    return tuple(map(hinted, batched(image)[1]))


def require_few_columns(columns: int) -> None:
    if columns > MOST_LOADS:
        raise NotImplementedError(f"a thread that would read over {MOST_LOADS} columns is left to ATen")


def cover(image: Tensor, rows: int) -> tuple[int, tuple[Any, ...]]:
    """Returns the blocks whose threads take this many `rows` each, and the argument that `locate` needs."""
    (images, channels, height, width), _ = batched(image)
    is_last = image.dim() == 4 and not image.is_contiguous() and image.is_contiguous(memory_format=torch.channels_last)
    sizes = images, channels, ceil_div(height, rows), width
    return ceil_div(math.prod(sizes), THREADS), (*unspecialized(sizes), tl.constexpr(is_last))


@triton.jit
def locate(sizes: tl.tuple, THREADS: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """Returns whether each thread has work, and its image, channel, band of rows and column."""
    index = tl.program_id(0).to(INDEX) * THREADS + tl.arange(0, THREADS)
    if sizes[4]:
        channel, index = index % extent(sizes[1]), index // extent(sizes[1])
    column, index = index % extent(sizes[3]), index // extent(sizes[3])
    band, image = index % extent(sizes[2]), index // extent(sizes[2])
    if not sizes[4]:
        channel, image = image % extent(sizes[1]), image // extent(sizes[1])
    return image < extent(sizes[0]), image, channel, band, column


@triton.jit
def pixel_at(
    start: tl.tensor, strides: tl.tuple, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    plane = image * extent(strides[0]) + channel * extent(strides[1])
    return start + (plane + row * extent(strides[2]) + column * extent(strides[3]))


@triton.jit
def share(window: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, COUNTS_PADDING: tl.constexpr) -> tl.tensor:
    """Returns one over the number of elements that a window averages along this axis."""
    start = window * AXIS[1] - AXIS[2]
    if COUNTS_PADDING:
        count = tl.minimum(start + AXIS[0], size + AXIS[2]) - start
    else:
        count = tl.minimum(start + AXIS[0], size) - tl.maximum(start, 0)
    return 1.0 / tl.maximum(count, 1).to(tl.float32)
