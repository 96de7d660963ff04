"""These are the Triton kernels for RMS norm and its backward pass, which three definitions share.

In the forward pass, a block holds a tile of whole rows in registers. It reads the input and the residual once, and
writes the norm and the new residual once, with one float32 for each row.

In the backward pass the blocks are persistent. Each has its next tiles copied to shared memory while it works on one,
and keeps partial sums of the weight's gradient in registers. A small second launch adds those up, in a fixed order. It
reads the gradients and the input once, and writes the input's gradient once. The partial sums add a float32 row for
each block, which is why there are few blocks and each is large.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.column_sums import column_sums
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.dtypes import promoted, require_float32_sums
from .._common.gradients import needs_backward
from .._common.hints import extent
from .._common.launch import Launch, multiprocessors, per_layout, shared_bytes, supports_pdl
from .._common.replay import replayed
from .._common.sizes import ceil_div, power_of_two
from .rows import as_rows, locate_tile, offsets, plan_persistent_rows, plan_rows, row_starts

FORWARD_TILE = 2048
# The bytes of each tensor that a thread of the forward pass loads. With few rows, it loads one vector.
FORWARD_THREAD_BYTES = 32
PREFETCHING_BLOCKS = tl.constexpr(4)
BACKWARD_TILE = 4096
BACKWARD_PER_THREAD = 16
WARPS_PER_SM = 8
# The bytes that one multiprocessor may have on their way to shared memory, and the most tiles of one block among them.
PREFETCHED_BYTES = 128 * 1024
PREFETCHED_TILES = 6
# The columns of partial sums that one block adds up.
STRIP_WIDTH = 32


@triton.jit
def _scale(weight: tl.tensor, column: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr) -> tl.tensor:
    """Loads the weight as a whole tile, so that it has the same layout as the other tiles."""
    spread = column + tl.zeros((HEIGHT, 1), tl.int32)
    return tl.load(weight + spread, mask=spread < extent(shape[2]), other=0.0).to(tl.float32)


@triton.jit
def _forward(
    out: tl.tensor, total: tl.tensor, rstds: tl.tensor, source: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, shape: tl.tuple, views: tl.tuple, PLUS_ONE: tl.constexpr, EARLY: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`views` are the source's, the residual's, the one that both outputs have, and the rows' numbers.

    With `EARLY`, the weight is loaded together with the rows, which shortens a block. Otherwise it comes from cache
    after the sum, which leaves registers for more blocks, and the first blocks bring it into the L2.
    """
    plane, row = locate_tile(tl.program_id(0).to(INDEX), shape, HEIGHT)
    column, length = tl.arange(0, WIDTH)[None, :].to(INDEX), extent(shape[2])
    is_row = row < extent(shape[1])
    inside, at = is_row & (column < length), offsets(views[2], shape, plane, row, column)
    x = tl.load(source + offsets(views[0], shape, plane, row, column), mask=inside, other=0.0).to(tl.float32)
    if EARLY:
        scale = _scale(weight, column, shape, HEIGHT)
    elif tl.program_id(0) < PREFETCHING_BLOCKS:
        tl.load(weight + tl.arange(0, WIDTH), mask=tl.arange(0, WIDTH) < length, volatile=True)
    if residual is not None:
        x += tl.load(residual + offsets(views[1], shape, plane, row, column), mask=inside, other=0.0).to(tl.float32)
        # The norm is of the rounded sum, as the reference's is, and that is all that the backward pass will have.
        rounded = x.to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        x = rounded.to(tl.float32)
    rstd = 1 / tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / length + eps)
    if not EARLY:
        scale = _scale(weight, column, shape, HEIGHT)
    tl.store(out + at, x * rstd * (1 + scale if PLUS_ONE else scale), mask=inside)
    if rstds is not None:
        tl.store(rstds + row_starts(views[3], shape, plane, row), rstd, mask=is_row)


@triton.jit(do_not_specialize=["tiles"])
def _backward(
    out: tl.tensor, recast: tl.tensor, sums: tl.tensor, source: tl.tensor, grad: tl.tensor, bypass: tl.tensor,
    rstds: tl.tensor, weight: tl.tensor, tiles: tl.tensor, shape: tl.tuple, views: tl.tuple, PLUS_ONE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`bypass` is the new residual's gradient, and `recast` is `out` again in another dtype.

    `views` are the source's, the gradient's, the bypass's, the one that both outputs have, and the rows' numbers.
    """
    launch_dependents(PDL)
    column, length = tl.arange(0, WIDTH)[None, :].to(INDEX), extent(shape[2])
    scale = _scale(weight, column, shape, HEIGHT)
    if PLUS_ONE:
        scale += 1
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        plane, row = locate_tile(tl.cast(tile, INDEX), shape, HEIGHT)
        is_row = row < extent(shape[1])
        inside, at = is_row & (column < length), offsets(views[3], shape, plane, row, column)
        x = tl.load(source + offsets(views[0], shape, plane, row, column), mask=inside, other=0.0)
        g = tl.load(grad + offsets(views[1], shape, plane, row, column), mask=inside, other=0.0).to(tl.float32)
        rstd = tl.load(rstds + row_starts(views[4], shape, plane, row), mask=is_row, other=0.0)
        if bypass is not None:
            added = tl.load(bypass + offsets(views[2], shape, plane, row, column), mask=inside, other=0.0)
        normal, scaled = x.to(tl.float32) * rstd, g * scale
        products += g * normal
        result = (scaled - normal * (tl.sum(scaled * normal, 1, keep_dims=True) / length)) * rstd
        if bypass is not None:
            result += added.to(tl.float32)
        tl.store(out + at, result, mask=inside)
        if recast is not None:
            tl.store(recast + at, result, mask=inside)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * length + column, column_sums(products), mask=column < length)


@triton.jit(do_not_specialize=["blocks"])
def _add_partial_sums(
    out: tl.tensor, sums: tl.tensor, blocks: tl.tensor, length: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, HEIGHT)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    in_row = column < extent(length)
    wait_for_primary(PDL)
    parts = tl.load(sums + row * extent(length) + column[None, :], mask=(row < blocks) & in_row[None, :], other=0.0)
    tl.store(out + column, tl.sum(parts, 0), mask=in_row)


class _BackwardPlan(NamedTuple):
    """A plan is the two launches of the backward pass, and the number of blocks in the first."""

    main: Launch
    add: Launch
    blocks: int


def _bytes_each(*tensors: Tensor | None) -> int:
    return sum(each.element_size() for each in tensors if each is not None)


@per_layout
def _plan_forward(out: Tensor, source: Tensor, residual: Tensor | None, plus_one: bool) -> Launch:
    is_few = source.shape[:-1].numel() < multiprocessors(source.device)
    per_thread = 8 if is_few else power_of_two(FORWARD_THREAD_BYTES // source.element_size())
    tensors = [source, source if residual is None else residual, out]
    rows = plan_rows(-1, tensors, tile=FORWARD_TILE, per_thread=per_thread)
    return Launch(
        _forward, rows.tiles, rows.shape, rows.views, plus_one, is_few, rows.height, rows.width, rows.index,
        warps=rows.warps,
    )  # fmt: skip


@per_layout
def _plan_backward(out: Tensor, source: Tensor, grad: Tensor, bypass: Tensor | None, plus_one: bool) -> _BackwardPlan:
    tensors, device = [source, grad, grad if bypass is None else bypass, out], source.device
    rows = plan_persistent_rows(tensors, most=BACKWARD_TILE, per_thread=BACKWARD_PER_THREAD)
    each_sm = max(WARPS_PER_SM // rows.warps, 1)
    steps = ceil_div(rows.tiles, each_sm * multiprocessors(device))
    blocks, tile = ceil_div(rows.tiles, steps), rows.height * rows.width
    # The compiler needs shared memory of its own, to change a float32 tile's layout.
    room = min(PREFETCHED_BYTES // each_sm, shared_bytes(device) - 8 * tile)
    prefetched = min(room // (tile * _bytes_each(source, grad, bypass)), PREFETCHED_TILES)
    stages, pdl = 1 if rows.is_transposed else 1 + max(prefetched, 0), supports_pdl(device)
    main = Launch(
        _backward, blocks, rows.tiles, rows.shape, rows.views, plus_one, rows.height, rows.width, stages, pdl,
        rows.index, warps=rows.warps,
    )  # fmt: skip
    height = power_of_two(blocks)
    add = Launch(
        _add_partial_sums, ceil_div(source.shape[-1], STRIP_WIDTH), blocks, rows.shape[2], height, STRIP_WIDTH, pdl,
        warps=min(max(height // 32, 1), 16), pdl=pdl,
    )  # fmt: skip
    return _BackwardPlan(main, add, blocks)


@replayed
def _normalise(
    source: Tensor, residual: Tensor | None, weight: Tensor, eps: float, plus_one: bool, saves: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the norm, the new residual, and the rows' inverse roots if it `saves` them."""
    rstd = source.new_empty(source.shape[:-1], dtype=torch.float32) if saves else None
    out = torch.empty_like(source, dtype=source.dtype if plus_one else promoted(source, weight))
    total = None if residual is None else torch.empty_like(source, dtype=promoted(source, residual))
    if out.numel():
        _plan_forward(out, source, residual, plus_one)(out, total, rstd, source, residual, weight.contiguous(), eps)
    return out, total, rstd


@replayed
def _differentiate(
    source: Tensor, weight: Tensor, rstd: Tensor, grad: Tensor, bypass: Tensor | None, plus_one: bool,
    dtypes: tuple[torch.dtype, ...], has_residual: bool, has_weight: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    out = torch.empty_like(source, dtype=dtypes[0])
    is_recast = has_residual and dtypes[1] is not dtypes[0]
    recast = torch.empty_like(source, dtype=dtypes[1]) if is_recast else None
    for_weight = weight.new_empty(weight.shape) if has_weight else None
    if out.numel():
        plan = _plan_backward(out, source, grad, bypass, plus_one)
        sums = rstd.new_empty((plan.blocks, len(weight))) if has_weight else None
        plan.main(out, recast, sums, source, grad, bypass, rstd, weight.contiguous())
        if has_weight:
            plan.add(for_weight, sums)
    elif for_weight is not None:
        for_weight.zero_()
    # As with PyTorch's own addition, the two terms share one gradient.
    return out, recast if is_recast else out if has_residual else None, for_weight


class _RMSNorm(torch.autograd.Function):
    """Its outputs are the norm and the new residual, which is None without an old one."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, residual: Tensor | None, weight: Tensor, eps: float, plus_one: bool
    ) -> tuple[Tensor, Tensor | None]:
        out, total, rstd = _normalise(source, residual, weight, eps, plus_one, True)
        ctx.save_for_backward(source if total is None else total, weight, rstd)
        ctx.dtypes, ctx.plus_one = (source.dtype, source.dtype if residual is None else residual.dtype), plus_one
        # A model's last layer has no use for the new residual, and zeros for its gradient would only have to be read.
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, bypass: Tensor | None) -> tuple[Tensor | None, ...]:
        source, weight, rstd = ctx.saved_tensors
        has_residual, has_weight = ctx.needs_input_grad[1:3]
        if grad is None:
            return bypass, bypass if has_residual else None, None, None, None
        settings = ctx.plus_one, ctx.dtypes, has_residual, has_weight
        return *_differentiate(source, weight, rstd, grad, bypass, *settings), None, None


def rms_norm(
    source: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, plus_one: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Returns the norm, and the new residual or None.

    With `plus_one`, it scales by one plus the weight and keeps the source's dtype, as Gemma does. Otherwise the
    weight's dtype promotes the norm's.
    """
    require_float32_sums(source, residual, weight)
    as_rows(source, source.shape[-1:], weight)
    if residual is not None and residual.shape != source.shape:
        raise NotImplementedError("the residual has another shape than the input")
    if needs_backward(source, residual, weight):
        return _RMSNorm.apply(source, residual, weight, float(eps), plus_one)  # type: ignore[no-any-return, no-untyped-call]
    return _normalise(source, residual, weight, float(eps), plus_one, False)[:2]
