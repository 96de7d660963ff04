"""This kernel computes all three gradients of layer norm.

For the input's gradient, each block holds a tile of whole rows in registers, of about 4,096 elements. The weight's and
the bias's gradients are sums down the columns, and are made in one of two ways:

- While the tensors are small, other blocks of the same launch sum strips of 16 or 32 columns. The blocks of one
  strip add up their parts through the look-back workspace.
- Past that size, the blocks are persistent. Each keeps partial sums over the tiles that it visits, and a small second
  launch adds them up.

It reads the gradient and the input from memory once, and writes the input's gradient once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES
from .._common.column_sums import column_sums
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.dtypes import dense, require_float32_sums
from .._common.hints import extent
from .._common.launch import Launch, cache_bytes, multiprocessors, per_layout, shared_bytes, supports_pdl
from .._common.lookback import WORDS_PER_THREAD, claim_workspace, prefetch, publish_sums, wait_for_sums
from .._common.replay import replayed
from .._common.sizes import ceil_div, power_of_two
from .._norms.rows import RowsPlan, as_rows, locate_tile, offsets, plan_persistent_rows, plan_rows, row_starts

# The most elements in a tile of rows.
TILE = 4096
WARPS_PER_SM = 16
# Every persistent block leaves two rows of partial sums, so they are few, and each has many tiles on their way.
PERSISTENT_WARPS_PER_SM, PER_THREAD, STAGES = 8, 16, 5
# The columns of partial sums that one block adds up.
ADDED_WIDTH = 8
# Up to this many rows, one block sums a narrow strip sooner than several can exchange the sums of a wide one.
FEW_ROWS = 1024
STRIP_WIDTH, NARROW_STRIP_WIDTH = 32, 16
UNROLL = 4
# Past this share of the L2 or this many rows, reading the two tensors twice takes longer than a second launch does.
CACHED_SHARE = 0.2
MANY_ROWS = 4096


@triton.jit
def _load_tile(
    inputs: tl.tuple, shape: tl.tuple, views: tl.tuple, plane: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Loads the gradient, the input, and the rows' means and inverse deviations. All are 0 outside the tensor."""
    is_row = row < extent(shape[1])
    inside, number = is_row & (column < extent(shape[2])), row_starts(views[3], shape, plane, row)
    g = tl.load(inputs[0] + offsets(views[1], shape, plane, row, column), mask=inside, other=0.0)
    x = tl.load(inputs[1] + offsets(views[2], shape, plane, row, column), mask=inside, other=0.0)
    mean, rstd = (
        tl.load(inputs[2] + number, mask=is_row, other=0.0),
        tl.load(inputs[3] + number, mask=is_row, other=0.0),
    )
    return g, x, mean, rstd


@triton.jit
def _normalised(tile: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    return tile[0].to(tl.float32), (tile[1].to(tl.float32) - tile[2].to(tl.float32)) * tile[3].to(tl.float32)


@triton.jit
def _store_both(targets: tl.tuple, at: tl.tensor, inside: tl.tensor, products: tl.tensor, grads: tl.tensor) -> None:
    if targets[0] is not None:
        tl.store(targets[0] + at, products, mask=inside)
    if targets[1] is not None:
        tl.store(targets[1] + at, grads, mask=inside)


@triton.jit
def _sum_strip(
    block: tl.tensor, sums: tl.tuple, inputs: tl.tuple, workspace: tl.tensor, epoch: tl.tensor, splits: tl.tensor,
    tiles: tl.tensor, shape: tl.tuple, views: tl.tuple, STRIP: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one block's part of a strip of columns. The strip's last block adds up the parts and stores them.

    `STRIP` holds a tile's height and width, how many tiles are loaded together, and how many blocks' slots are polled.
    """
    HEIGHT: tl.constexpr = STRIP[0]
    WIDTH: tl.constexpr = STRIP[1]
    UNROLL: tl.constexpr = STRIP[2]
    WINDOW: tl.constexpr = STRIP[3]
    strips, share = tl.cdiv(extent(shape[2]), WIDTH), tl.cdiv(tiles, splits)
    strip, split, lane = block % strips, block // strips, tl.arange(0, WIDTH)
    column, end = (strip * WIDTH + lane).to(INDEX), tl.minimum((split + 1) * share, tiles)
    if WINDOW > 0:
        slots = workspace + (strip * splits * WIDTH + lane[:, None]) * 2 + tl.arange(0, 2)[None, :]
        prefetch(slots + split * 2 * WIDTH)
    products, grads = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(split * share, end, UNROLL):
        loaded = ()
        for i in tl.static_range(UNROLL):
            plane, row = locate_tile(tl.cast(first + i, INDEX), shape, HEIGHT)
            row += tl.where(first + i < end, 0, extent(shape[1]))
            loaded = loaded + (_load_tile(inputs, shape, views, plane, row, column[None, :]),)  # type: ignore[assignment]  # noqa: RUF005
        for i in tl.static_range(UNROLL):
            g, normal = _normalised(loaded[i])
            products += g * normal
            grads += g
    both = tl.sum(tl.join(products, grads), 0)
    if WINDOW > 0:
        if split < splits - 1:
            publish_sums(slots + split * 2 * WIDTH, both, epoch)
        else:
            earlier = tl.arange(0, WINDOW)[:, None, None]
            both += tl.sum(wait_for_sums(slots[None, :, :] + earlier * 2 * WIDTH, earlier < split, epoch), 0)
    if split == splits - 1:
        for_weight, for_bias = tl.split(both)
        _store_both(sums, column, column < extent(shape[2]), for_weight, for_bias)


@triton.jit
def _scale(weight: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads the weight as a whole tile, so that it has the same layout as the other tiles."""
    column = tl.arange(0, WIDTH)[None, :] + tl.zeros((HEIGHT, 1), tl.int32)
    return 1.0 if weight is None else tl.load(weight + column, mask=column < extent(shape[2]), other=0.0)


@triton.jit
def _one_tile(
    tile: tl.tensor, out: tl.tensor, inputs: tl.tuple, scale: tl.tensor, shape: tl.tuple, views: tl.tuple,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Writes the input's gradient for one tile, and returns its terms of the weight's and the bias's gradients."""
    plane, row = locate_tile(tl.cast(tile, INDEX), shape, HEIGHT)
    column, length = tl.arange(0, WIDTH)[None, :].to(INDEX), extent(shape[2])
    loaded = _load_tile(inputs, shape, views, plane, row, column)
    g, normal = _normalised(loaded)
    scaled = g * scale
    slope, level = tl.sum(scaled * normal, 1, keep_dims=True) / length, tl.sum(scaled, 1, keep_dims=True) / length
    result = (scaled - level - normal * slope) * loaded[3].to(tl.float32)
    inside = (row < extent(shape[1])) & (column < length)
    tl.store(out + offsets(views[0], shape, plane, row, column), result, mask=inside)
    return g * normal, g


@triton.jit(do_not_specialize=["epoch", "strip_blocks", "splits", "strip_tiles"])
def _strips_and_rows(
    out: tl.tensor, sums: tl.tuple, inputs: tl.tuple, weight: tl.tensor, workspace: tl.tensor, epoch: tl.tensor,
    strip_blocks: tl.tensor, splits: tl.tensor, strip_tiles: tl.tensor, shape: tl.tuple, views: tl.tuple,
    STRIP: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < strip_blocks:
        # With nothing to store, the strip's loop is dead code, on which Triton 3.6's compiler fails.
        if sums[0] is not None or sums[1] is not None:
            block = tl.program_id(0)
            _sum_strip(block, sums, inputs, workspace, epoch, splits, strip_tiles, shape, views, STRIP, INDEX)
    else:
        scale = _scale(weight, shape, HEIGHT, WIDTH)
        _one_tile(tl.program_id(0) - strip_blocks, out, inputs, scale, shape, views, HEIGHT, WIDTH, INDEX)


@triton.jit(do_not_specialize=["tiles"])
def _persistent_rows(
    out: tl.tensor, sums: tl.tuple, inputs: tl.tuple, weight: tl.tensor, tiles: tl.tensor, shape: tl.tuple,
    views: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    scale = _scale(weight, shape, HEIGHT, WIDTH)
    products, grads = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        product, g = _one_tile(tile, out, inputs, scale, shape, views, HEIGHT, WIDTH, INDEX)
        products += product
        grads += g
    column, length = tl.arange(0, WIDTH)[None, :], extent(shape[2])
    _store_both(sums, tl.program_id(0) * length + column, column < length, column_sums(products), column_sums(grads))


@triton.jit(do_not_specialize=["blocks"])
def _add_partial_sums(
    products: tl.tensor, grads: tl.tensor, sums: tl.tuple, blocks: tl.tensor, length: tl.tuple, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, HEIGHT)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    in_row = column < extent(length)
    at, inside = row * extent(length) + column[None, :], (row < blocks) & in_row[None, :]
    wait_for_primary(PDL)
    first, second = tl.load(products + at, mask=inside, other=0.0), tl.load(grads + at, mask=inside, other=0.0)
    _store_both(sums, column, in_row, tl.sum(first, 0), tl.sum(second, 0))


class _Plan(NamedTuple):
    """A plan is the main launch, with either its number of workspace slots or a second launch."""

    main: Launch
    words: int = 0
    # The second launch, and the shape of the sums that it adds.
    add: Launch | None = None
    partial_sums: tuple[int, int] = (0, 0)


def _plan_persistent(rows: RowsPlan, source: Tensor) -> _Plan:
    most = multiprocessors(source.device) * max(PERSISTENT_WARPS_PER_SM // rows.warps, 1)
    blocks, length = ceil_div(rows.tiles, ceil_div(rows.tiles, most)), source.shape[-1]
    fitting = shared_bytes(source.device) // (2 * rows.height * rows.width * source.element_size())
    stages = min(STAGES, fitting) if rows.width <= TILE else 1
    height, pdl = power_of_two(blocks), supports_pdl(source.device)
    main = Launch(
        _persistent_rows, blocks, rows.tiles, rows.shape, rows.views, rows.height, rows.width, stages, rows.index,
        pdl, warps=rows.warps,
    )  # fmt: skip
    add = Launch(
        _add_partial_sums, ceil_div(length, ADDED_WIDTH), blocks, rows.shape[2], height, ADDED_WIDTH, pdl,
        warps=min(max(height // 64, 1), 16), pdl=pdl,
    )  # fmt: skip
    return _Plan(main, add=add, partial_sums=(blocks, length))


def _plan_strips(rows: RowsPlan, source: Tensor, has_sums: bool) -> _Plan:
    warps, each_plane = max(rows.warps, 4), rows.total // rows.planes
    width = min(rows.width, NARROW_STRIP_WIDTH if rows.is_transposed or rows.total <= FEW_ROWS else STRIP_WIDTH)
    height = min(32 * warps * VECTOR_BYTES // source.element_size() // width, power_of_two(each_plane))
    strips, tiles = ceil_div(source.shape[-1], width), rows.planes * ceil_div(each_plane, height)
    most = min(WARPS_PER_SM * multiprocessors(source.device) // warps // strips, WORDS_PER_THREAD * 32 * warps // width)
    splits = ceil_div(tiles, UNROLL * ceil_div(tiles, UNROLL * max(most, 1))) if tiles > 2 * UNROLL else 1
    window = max(power_of_two(splits), 16 * warps // width) if splits > 1 else 0
    blocks = strips * splits * has_sums
    main = Launch(
        _strips_and_rows, blocks + rows.tiles, blocks, splits, tiles, rows.shape, rows.views,
        (height, width, min(UNROLL, tiles), window), rows.height, rows.width, rows.index, warps=warps,
    )  # fmt: skip
    return _Plan(main, words=2 * strips * splits * width if window else 0)


@per_layout
def _plan(out: Tensor, grad: Tensor, source: Tensor, has_sums: bool) -> _Plan:
    tensors, length = [out, grad, source], source.shape[-1]
    rows = plan_rows(-1, tensors, tile=TILE, per_thread=32)
    if rows.is_transposed:
        return _plan_strips(rows, source, has_sums)
    if has_sums and (2 * source.nbytes > CACHED_SHARE * cache_bytes(source.device) or rows.total > MANY_ROWS):
        return _plan_persistent(plan_persistent_rows(tensors, most=TILE, per_thread=PER_THREAD), source)
    if length <= 4 * STRIP_WIDTH or rows.total <= FEW_ROWS:
        # There are few strip blocks, so each needs more threads.
        rows = plan_rows(-1, tensors, tile=TILE, per_thread=16)
    return _plan_strips(rows, source, has_sums)


@replayed
def native_layer_norm_backward_kernel_impl(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    require_float32_sums(grad_out, input, weight, bias)
    grad, source = as_rows(grad_out, normalized_shape), as_rows(input, normalized_shape, weight, bias)
    if grad.shape != source.shape or not mean.numel() == rstd.numel() == source.shape[:-1].numel():
        raise NotImplementedError("the gradient or the statistics do not match the input")
    out = torch.empty_like(input, memory_format=torch.contiguous_format)
    sums = tuple(
        torch.empty_like(like, memory_format=torch.contiguous_format) if wanted and like is not None else None
        for like, wanted in ((weight, output_mask[1]), (bias, output_mask[2]))
    )
    if out.numel() == 0:
        return out if output_mask[0] else None, *(None if each is None else each.zero_() for each in sums)
    plan = _plan(as_rows(out, normalized_shape), grad, source, sums[0] is not None or sums[1] is not None)
    inputs, weight = (grad, source, mean.contiguous(), rstd.contiguous()), dense(weight)
    if plan.add is None:
        plan.main(out, sums, inputs, weight, *claim_workspace(plan.words, out.device))
    else:
        partial_sums = (
            input.new_empty(plan.partial_sums, dtype=torch.float32),
            input.new_empty(plan.partial_sums, dtype=torch.float32),
        )
        plan.main(out, partial_sums, inputs, weight)
        plan.add(*partial_sums, sums)
    return out if output_mask[0] else None, *sums
