"""These helpers give each thread a few rows of one column of an image.

Neighbouring threads take neighbouring channels of a channels-last image, and otherwise neighbouring columns. So every
access of a warp is coalesced, whatever the image's width and alignment.

These kernels are bound by their instructions, of which most would go on masks and on finding a thread's place. So a
thread past the end repeats the last one's work, the last band of rows overlaps the one before, and only an access that
can fall outside the image has a mask. A thread may take the same place in several planes.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import is_below
from .._common.division import as_divisor, divide
from .._common.hints import extent, hinted
from .._common.launch import multiprocessors
from .._common.sizes import ceil_div

THREADS = 128
# A thread's loads are written out one by one, up to this many. Past it, the rows are a loop.
MOST_LOADS = 40
# A thread takes several rows or planes only if that leaves each multiprocessor this many blocks.
LEAST_BLOCKS_PER_SM = 8


def batched(image: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns an image's shape and strides, with a batch of one if it has none."""
    missing = 4 - image.dim()
    return (1,) * missing + tuple(image.shape), (0,) * missing + image.stride()


def strides_of(image: Tensor) -> tuple[Any, ...]:
    return tuple(map(hinted, batched(image)[1]))


def require_few_columns(columns: int) -> None:
    if columns > MOST_LOADS:
        raise NotImplementedError(f"a thread that would read over {MOST_LOADS} columns is left to ATen")


def each_thread(items: int, device: torch.device) -> int:
    """Returns how many of these items a thread can take and still leave the device enough threads."""
    return max(items // (THREADS * LEAST_BLOCKS_PER_SM * multiprocessors(device)), 1)


def cover(image: Tensor, bands: int, most_planes: int = 1) -> tuple[int, tuple[Any, ...]]:
    """Returns the blocks for an image of this many bands, and the argument that `locate` needs."""
    (images, channels, _, width), _ = batched(image)
    is_last = image.dim() == 4 and not image.is_contiguous() and image.is_contiguous(memory_format=torch.channels_last)
    shared = images if is_last else channels
    planes = 1 << max(min(most_planes, shared // 4), 1).bit_length() - 1
    groups = ceil_div(shared, planes)
    threads = math.prod([channels if is_last else images, groups, bands, width])
    divisors = map(as_divisor, (channels if is_last else groups, bands, width))
    counts = (hinted(each) for each in (threads, groups, shared))
    return ceil_div(threads, THREADS), (*divisors, *counts, tl.constexpr(is_last), tl.constexpr(planes))


@triton.jit
def locate(block: tl.tensor, sizes: tl.tuple, THREADS: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """Returns the image, the channel, the band and the column, for each thread in each of its planes."""
    PLANES: tl.constexpr = sizes[7]
    lane = tl.arange(0, PLANES * THREADS)
    index = tl.minimum(block.to(INDEX) * THREADS + lane % THREADS, extent(sizes[3]) - 1)
    if sizes[6]:
        index, channel = divide(index, sizes[0])
    index, column = divide(index, sizes[2])
    image, band = divide(index, sizes[1])
    step, last = (lane // THREADS).to(INDEX) * extent(sizes[4]), extent(sizes[5]) - 1
    if sizes[6]:
        image = tl.minimum(image + step, last)
    else:
        image, channel = divide(image, sizes[0])
        channel = tl.minimum(channel + step, last)
    return image, channel, band, column


def safe_offsets(first: int, last: int, offsets: range, size: int) -> tuple[int, int]:
    """Returns the start and the stop of the offsets that stay inside an axis, from every place in `first` to `last`."""
    return max(-first, offsets.start), max(min(size - last, offsets.stop), offsets.start)


@triton.jit
def is_inside(place: tl.tensor, offset: tl.tensor, size: tl.tensor, SAFE: tl.constexpr) -> tl.tensor:
    """Whether `place + offset` lies in an axis. For a constant among `safe_offsets`, this compiles to nothing."""
    offset = tl.zeros_like(place) + offset
    return ((offset >= SAFE[0]) & (offset < SAFE[1])) | is_below(place + offset, size)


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
