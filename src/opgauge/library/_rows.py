"""Tiles of whole rows, for operators that reduce along one dimension and then use the result along it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from opgauge.library._addressing import VECTOR_BYTES, index_type
from opgauge.library._hints import all_hinted, extent, hinted, offset_in
from opgauge.library._launch import multiprocessors
from opgauge.library._sizes import ceil_div, merge_dims, power_of_two

# A row stays in registers.
LONGEST_ROW = 16384
SECTOR_BYTES = 32
# A tile that runs down a transposed tensor takes a sector of each column, unless it would outgrow this.
TRANSPOSED_TILE = 4096


class Rows(NamedTuple):
    """`shape` and `views` are kernel arguments. The last view numbers the rows."""

    shape: tuple[Any, ...]
    views: tuple[Any, ...]
    total: int
    planes: int
    is_transposed: bool
    tiles: int
    height: int
    width: int
    warps: int
    index: Any


def as_rows(tensor: torch.Tensor, last_sizes: Sequence[int], *parameters: torch.Tensor | None) -> torch.Tensor:
    """With its last dimensions as one. Those must have these sizes, which must be the parameters' shape."""
    sizes = tuple(last_sizes)
    shapes = [tensor.shape[-len(sizes) :], *(each.shape for each in parameters if each is not None)]
    if not sizes or 0 in sizes or any(shape != sizes for shape in shapes):
        raise NotImplementedError(f"needs rows and parameters of the shape {list(sizes)}, with elements")
    return tensor if len(sizes) == 1 else tensor.flatten(-len(sizes))


def plan_rows(dim: int, tensors: Sequence[torch.Tensor], *, tile: int, per_thread: int) -> Rows:
    """For tensors of one shape. A tile has about `tile` elements, and runs down whichever dimension lies closest."""
    shape, itemsize = list(tensors[0].shape), tensors[0].element_size()
    length = shape.pop(dim)
    if length > LONGEST_ROW:
        raise NotImplementedError(f"a row of {length:,} elements is longer than {LONGEST_ROW:,}")
    strides = [list(tensor.stride()) for tensor in tensors]
    across = [each.pop(dim) for each in strides]
    walk = merge_dims(shape, *strides, [math.prod(shape[i + 1 :]) for i in range(len(shape))])
    transposed = [steps.index(1) for steps, step in zip(walk.strides, across, strict=False) if step != 1 and 1 in steps]
    down = transposed[0] if transposed else walk.sizes.index(max(walk.sizes))
    planes, rows = [size for i, size in enumerate(walk.sizes) if i != down] or [1], walk.sizes[down]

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
        for steps, step, factor in zip(walk.strides, [*across, 0], [vector] * len(tensors) + [1], strict=True)
    )
    return Rows(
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


@triton.jit
def place_of(tile: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's plane, and its rows as a column."""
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
