"""This kernel copies images or filters into a layout that a matrix product can read in wide vectors.

It reads and writes them once.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES
from .._common.hints import extent, hinted
from .._common.launch import Launch
from .._common.sizes import ceil_div
from .matrices import Matrix, inside, load_tile, pixels_hint, tile_at
from .problem import Layout, Problem
from .tiles import FEW_CHANNELS

CHANNELS, PIXELS = 64, 64
# With fewer channels than this on either side, a 1x1 convolution gains less from a copy than the copy takes. The
# first is for an image that must be gathered, and the second for one that only has narrow vectors.
LEAST_JOINED_CHANNELS = 192, 384


@triton.jit
def _pack(
    out: tl.tensor, source: tl.tensor, channels_hint: tl.tuple, pixels_hint: tl.tuple, out_matrix: tl.tuple,
    matrix: tl.tuple, CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    channels, pixels = extent(channels_hint), extent(pixels_hint)
    tiles = tl.cdiv(channels, CHANNELS)
    first = tl.program_id(0) % tiles * CHANNELS
    pixel = tl.program_id(0) // tiles * PIXELS + tl.arange(0, PIXELS)
    mask = inside(channels - first, pixel < pixels, CHANNELS, False)
    tile = load_tile(tile_at(source, matrix, first, pixel, CHANNELS), mask, matrix[3])
    tl.store(tile_at(out, out_matrix, first, pixel, CHANNELS), tile, mask=mask)


def packed_layout(
    problem: Problem, layout: Layout, channels: int, is_backward: bool, tuning: Mapping[str, int]
) -> Layout:
    """Returns the layout in which to read a tensor whose groups have this many `channels`."""
    images, all_channels, height, width = layout.shape
    if layout.steps[1] == 1:
        return layout
    if problem.taps > 1:
        # In channels-last, a window that is shifted by a pixel stays aligned.
        packs = tuning.get("packs", channels > FEW_CHANNELS and channels % 4 == 0)
        return Layout.dense(layout.shape, True) if packs else layout
    # An image of an odd size leaves its channels unaligned. Those of the whole batch, end to end, are aligned again.
    joined = Layout(layout.shape, (height * width, images * height * width, width, 1))
    before, after = (Matrix.of(each, all_channels, problem.itemsize).vector for each in (layout, joined))
    is_worth = min(problem.weight.shape[:2]) >= LEAST_JOINED_CHANNELS[before > 1] and (before == 1 or is_backward)
    is_read_whole = (height, width) == problem.output.shape[2:]
    return joined if after > before and is_read_whole and tuning.get("joins", is_worth) else layout


class Packing:
    """A packing gives a tensor that has the layout `given` in another `layout`. It copies only if those differ."""

    def __init__(self, given: Layout, layout: Layout, itemsize: int) -> None:
        self.layout, self._launch, channels = layout, None, layout.shape[1]
        if layout != given:
            matrices = [Matrix.of(each, channels, itemsize) for each in (layout, given)]
            self._launch = Launch(
                _pack, ceil_div(channels, CHANNELS) * ceil_div(math.prod(matrices[0].sizes), PIXELS),
                hinted(channels, VECTOR_BYTES // itemsize), pixels_hint(*matrices),
                *(each.hints() for each in matrices), CHANNELS, PIXELS,
            )  # fmt: skip

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._launch is None:
            return tensor
        packed = self.layout.empty(tensor)
        self._launch(packed, tensor)
        return packed
