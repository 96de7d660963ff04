"""This kernel concatenates tensors, with one launch for up to 32 of them.

Inputs share a launch if they are evenly spaced runs of contiguous memory, as dense tensors and their slices are. Each
block copies up to 8 KiB of one input, in vectors. Any other input gets a launch of its own, which transposes tiles of
4,096 elements in shared memory. A lone input that is laid out as the output is left to the driver's copy.

It reads each input once and writes the output once, which is twice the output's bytes.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._common.addressing import index_type, offset_of, vector_width, vectors_at
from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._common.sizes import ceil_div, merge_dims, power_of_two
from .arguments import plan_cat

# Every block chooses among all the inputs of its launch, so that choice has to stay short.
INPUTS_PER_LAUNCH = 32
VECTORS_PER_BLOCK = 512
WARPS = 4
TILE_SIDE = 64


class _Runs(NamedTuple):
    """An input seen as rows of `width` contiguous elements, `stride` apart, that go to the output's `column`."""

    position: int
    width: int
    stride: int
    column: int


def _unspecialised(values: Sequence[int]) -> tuple[int, ...]:
    """Encodes numbers so that none is 1 or a multiple of 16. Triton compiles anew for each pattern of those."""
    return tuple(2 * value + 3 for value in values)


@triton.jit
def _pick(values: tl.tuple, chosen: tl.tensor) -> tl.tensor:
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(chosen == i, values[i], value)
    return value


@triton.jit(do_not_specialize=["rows", "out_width"])
def _copy_runs(
    out: tl.tensor, sources: tl.tuple, first_blocks: tl.tuple, widths: tl.tuple, strides: tl.tuple,
    columns: tl.tuple, rows: tl.tensor, out_width: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    chosen = 0
    for i in tl.static_range(1, len(sources)):
        chosen += (block >= (first_blocks[i] - 3) // 2).to(tl.int32)
    first_block = (_pick(first_blocks, chosen) - 3) // 2
    width = (_pick(widths, chosen) - 3) // 2
    stride = (_pick(strides, chosen) - 3) // 2
    column = (_pick(columns, chosen) - 3) // 2

    index = (block - first_block).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row, within = index // width, index % width
    inside = (row < rows)[:, None]
    values = tl.load(vectors_at(_pick(sources, chosen), row * stride + within, VECTOR), mask=inside)
    tl.store(vectors_at(out, row * out_width + column + within, VECTOR), values, mask=inside)


@triton.jit
def _copy_tiles(
    out: tl.tensor, source: tl.tensor, sizes: tl.tuple, out_strides: tl.tuple, source_strides: tl.tuple,
    height: tl.tensor, out_down: tl.tensor, source_down: tl.tensor, width: tl.tensor, out_across: tl.tensor,
    source_across: tl.tensor, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0).to(INDEX)
    tiles_across, tiles_down = tl.cdiv(width, TILE_WIDTH), tl.cdiv(height, TILE_HEIGHT)
    across = (tile % tiles_across * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    down = (tile // tiles_across % tiles_down * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT))[:, None]
    plane = tile // tiles_across // tiles_down
    inside = (across < width) & (down < height)
    source += offset_of(plane, sizes, source_strides) + down * source_down + across * source_across
    out += offset_of(plane, sizes, out_strides) + down * out_down + across * out_across
    tl.store(out, tl.load(source, mask=inside), mask=inside)


class _Plan(NamedTuple):
    """A plan is the output's layout and the launches that fill it.

    Each launch comes with the positions of its inputs in the list. A tiled copy also has the offset in the output where
    it starts.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    runs: list[tuple[Launch, list[int]]]
    tiles: list[tuple[Launch, int, int]]


@replayed
def cat_kernel_impl(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    sources = [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors]
    plan = _plan(dim, *sources)
    if len(sources) == 1 and sources[0].stride() == plan.strides:
        return sources[0].clone()
    out = sources[0].new_empty_strided(plan.shape, plan.strides)
    for launch, positions in plan.runs:
        launch(out, tuple([sources[position] for position in positions]))
    for launch, position, start in plan.tiles:
        launch(out.as_strided((1,), (1,), start), sources[position])
    return out


@per_layout
def _plan(dim: int, *sources: torch.Tensor) -> _Plan:
    out, dim, pieces = plan_cat(sources, dim)
    plan = _Plan(out.shape, out.stride(), [], [])
    if not pieces:
        return plan
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    out_width = out.shape[dim] * out.stride(dim)
    rows = out.numel() // out_width
    runs = []
    for start, position in pieces:
        source, column = sources[position], start * out.stride(dim)
        width = source.numel() // rows
        stride = _row_stride(source, order, width)
        if stride is None:
            plan.tiles.append((_tiles(out.narrow(dim, start, source.shape[dim]), source, order), position, column))
        else:
            runs.append(_Runs(position, width, stride, column))
    index = index_type(out, *sources)
    for first in range(0, len(runs), INPUTS_PER_LAUNCH):
        plan.runs.append(_runs(runs[first : first + INPUTS_PER_LAUNCH], out.element_size(), rows, out_width, index))
    return plan


def _row_stride(source: torch.Tensor, order: list[int], width: int) -> int | None:
    """Returns the stride between the input's runs of `width` contiguous elements, or None if it has no such runs."""
    shape, strides = source.shape, source.stride()
    match merge_dims([shape[dim] for dim in order], [strides[dim] for dim in order]):
        case (_,), ((1,),):
            return width
        case (_,), ((stride,),) if width == 1:
            return stride
        case (_, inner), ((stride, 1),) if inner == width:
            return stride
    return None


def _runs(runs: list[_Runs], itemsize: int, rows: int, out_width: int, index: Any) -> tuple[Launch, list[int]]:
    positions, *extents = zip(*runs, strict=True)
    vector = vector_width(itemsize, [out_width, *(value for values in extents for value in values)])
    block = VECTORS_PER_BLOCK * min(16 // itemsize // vector, 2)
    *first_blocks, blocks = accumulate((ceil_div(rows * run.width // vector, block) for run in runs), initial=0)
    launch = Launch(
        _copy_runs, blocks, _unspecialised(first_blocks),
        *(_unspecialised([value // vector for value in values]) for values in extents),
        rows, out_width // vector, vector, block, index, warps=WARPS, as_integers=2,
    )  # fmt: skip
    return launch, list(positions)


def _tiles(out: torch.Tensor, source: torch.Tensor, order: list[int]) -> Launch:
    """Plans a tiled copy. A tile spans the output's fastest dimension and the input's, so both are coalesced."""
    loops = merge_dims(*([each[dim] for dim in order] for each in (out.shape, out.stride(), source.stride())))
    *outer, across = zip(loops.sizes, *loops.strides, strict=True)
    down = outer.pop(min(range(len(outer)), key=lambda i: outer[i][2] or math.inf)) if outer else (1, 0, 0)
    sizes, out_strides, source_strides = zip(*outer or [(1, 0, 0)], strict=True)
    tile_height = min(power_of_two(down[0]), TILE_SIDE**2 // min(power_of_two(across[0]), TILE_SIDE))
    tile_width = min(power_of_two(across[0]), TILE_SIDE**2 // tile_height)
    tiles = ceil_div(across[0], tile_width) * ceil_div(down[0], tile_height) * math.prod(sizes)
    return Launch(
        _copy_tiles, tiles, sizes, out_strides, source_strides, *down, *across,
        tile_height, tile_width, index_type(out, source), as_integers=2,
    )  # fmt: skip
