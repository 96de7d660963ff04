"""These helpers cut a tensor into tiles of whole rows, for layer norm and softmax.

A row runs along the dimension that is reduced. It stays in registers, so a kernel can use the row's sum without reading
it again. Of the other dimensions, a tile runs down one, and the rest number the planes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._common.addressing import VECTOR_BYTES, index_type
from .._common.column_sums import LEAST_HEIGHT
from .._common.hints import all_hinted, extent, hinted, offset_in
from .._common.launch import multiprocessors
from .._common.sizes import ceil_div, merge_dims, power_of_two

# A row must fit in a block's registers.
LONGEST_ROW = 16384
SECTOR_BYTES = 32
# A tile that runs down a transposed tensor takes a sector of each column, unless it would outgrow this.
TRANSPOSED_TILE = 4096
# A persistent block takes rows of up to this many vectors in tall tiles, of at least this many elements.
NARROW_VECTORS, NARROW_TILE = 32, 2048


class RowsPlan(NamedTuple):
    """A plan says how some tensors of one shape are cut into tiles of `height` x `width`."""

    # A kernel argument: the planes' sizes, the rows in a plane, a row's length, and whether there is just one plane.
    shape: tuple[Any, ...]
    # A kernel argument: each tensor's strides between planes, rows and columns. One more view numbers the rows.
    views: tuple[Any, ...]
    # The number of rows in all planes.
    total: int
    planes: int
    is_transposed: bool
    tiles: int
    height: int
    width: int
    warps: int
    index: Any


def as_rows(tensor: torch.Tensor, last_sizes: Sequence[int], *parameters: torch.Tensor | None) -> torch.Tensor:
    """Flattens a tensor's last dimensions into one. It declines unless they, and the parameters, have these sizes."""
    sizes = tuple(last_sizes)
    shapes = [tensor.shape[-len(sizes) :], *(each.shape for each in parameters if each is not None)]
    if not sizes or 0 in sizes or any(shape != sizes for shape in shapes):
        raise NotImplementedError(f"needs rows and parameters of the shape {list(sizes)}, with elements")
    return tensor if len(sizes) == 1 else tensor.flatten(-len(sizes))


def plan_rows(dim: int, tensors: Sequence[torch.Tensor], *, tile: int, per_thread: int) -> RowsPlan:
    """Plans tiles of about `tile` elements, for tensors of one shape whose rows run along `dim`.

    A tile runs down a contiguous dimension if some tensor is transposed, and otherwise down the longest.
    """
    shape, itemsize = list(tensors[0].shape), tensors[0].element_size()
    length = shape.pop(dim)
    if length > LONGEST_ROW:
        raise NotImplementedError(f"a row of {length:,} elements is longer than {LONGEST_ROW:,}")
    strides = [list(tensor.stride()) for tensor in tensors]
    across = [each.pop(dim) for each in strides]
    loops = merge_dims(shape, *strides, [math.prod(shape[i + 1 :]) for i in range(len(shape))])
    transposed = [
        steps.index(1) for steps, step in zip(loops.strides, across, strict=False) if step != 1 and 1 in steps
    ]
    down = transposed[0] if transposed else loops.sizes.index(max(loops.sizes))
    planes, rows = [size for i, size in enumerate(loops.sizes) if i != down] or [1], loops.sizes[down]

    width, vector = power_of_two(length), VECTOR_BYTES // itemsize
    enough_tiles = power_of_two(math.prod(shape) // (2 * multiprocessors(tensors[0].device)))
    height = max(min(tile // width, enough_tiles), 32 * vector // width, 1)
    if transposed:
        height = max(height, min(SECTOR_BYTES // itemsize, max(TRANSPOSED_TILE // width, min(4, LONGEST_ROW // width))))
    height = min(height, power_of_two(rows))
    if math.gcd(vector, rows if transposed else length) == 1:
        # Each element has an address of its own to keep.
        per_thread //= 2
    views = tuple(
        (
            all_hinted([step for i, step in enumerate(steps) if i != down] or [0], factor),
            hinted(steps[down], factor),
            hinted(step, factor),
        )
        for steps, step, factor in zip(loops.strides, [*across, 0], [vector] * len(tensors) + [1], strict=True)
    )
    return RowsPlan(
        shape=(
            all_hinted(planes),
            hinted(rows, vector if transposed else 1),
            hinted(length, vector),
            tl.constexpr(planes == [1]),
        ),
        views=views,
        total=math.prod(shape),
        planes=math.prod(planes),
        is_transposed=bool(transposed),
        tiles=math.prod(planes) * ceil_div(rows, height),
        height=height,
        width=width,
        warps=min(max(height * width // per_thread // 32, 1), 16),
        index=index_type(*tensors),
    )


def plan_persistent_rows(tensors: Sequence[torch.Tensor], *, most: int, per_thread: int) -> RowsPlan:
    """Plans tiles of up to `most` elements, for blocks that also sum their tiles down the columns.

    A long row is spread over all of a block's warps, so that each of those sums stays in one thread.
    """
    width, vector = power_of_two(tensors[0].shape[-1]), VECTOR_BYTES // tensors[0].element_size()
    is_narrow = width <= NARROW_VECTORS * vector
    tile = max(LEAST_HEIGHT.value * width, NARROW_TILE) if is_narrow else min(width * per_thread // vector, most)
    return plan_rows(-1, tensors, tile=tile, per_thread=per_thread)


@triton.jit
def locate_tile(tile: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's plane, and the numbers of its rows as a column."""
    plane = tl.zeros_like(tile)
    if not shape[3]:
        tiles_down = tl.cdiv(extent(shape[1]), HEIGHT)
        plane, tile = tile // tiles_down, tile % tiles_down
    return plane, (tile * HEIGHT + tl.arange(0, HEIGHT))[:, None]


@triton.jit
def row_starts(view: tl.tuple, shape: tl.tuple, plane: tl.tensor, row: tl.tensor) -> tl.tensor:
    return offset_in(plane, shape[0], view[0]) + row * extent(view[1])


@triton.jit
def offsets(view: tl.tuple, shape: tl.tuple, plane: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return row_starts(view, shape, plane, row) + column * extent(view[2])
