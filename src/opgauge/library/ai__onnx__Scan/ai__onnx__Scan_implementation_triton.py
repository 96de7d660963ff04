"""This kernel computes a prefix sum down the first dimension in one launch, by decoupled look-back.

Each block takes a tile: a chunk of the steps, across a strip of the lanes. It publishes the tile's sum in the look-back
workspace. It then adds up the sums of the blocks before it, in one wide read and in a fixed order. Blocks form windows,
and the last block of each publishes its running total instead, so no block looks back further than one window.

It reads the input once and writes the output once.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._common.addressing import index_type
from .._common.dtypes import require_float32_sums
from .._common.launch import Launch, per_layout
from .._common.lookback import claim_workspace, prefetch, publish_sums, wait_for_sums
from .._common.replay import replayed
from .._common.sizes import ceil_div, power_of_two

# The number of blocks to aim for, which is about one for each multiprocessor of a large GPU.
BLOCKS = 128


class _Plan(NamedTuple):
    """A plan gives a tile's shape, `groups` x `run` steps of `columns` lanes. One thread adds up a run by itself."""

    columns: int
    groups: int
    run: int
    warps: int


@triton.jit
def _join(
    left_through: tl.tensor, left_before: tl.tensor, right_through: tl.tensor, right_before: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Scans inclusively and exclusively at once. Subtracting each element afterwards would turn infinity into NaN."""
    return left_through + right_through, left_through + right_before


@triton.jit(do_not_specialize=["epoch", "steps"])
def _scan(
    final: tl.tensor, out: tl.tensor, state: tl.tensor, source: tl.tensor, workspace: tl.tensor, epoch: tl.tensor,
    steps: tl.tensor, state_stride: tl.tensor, LANES: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    REVERSE: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr, WINDOW: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    strips, chunks = tl.cdiv(LANES, COLUMNS), tl.cdiv(steps, GROUPS * RUN)
    strip, chunk = (tl.program_id(0) % strips).to(INDEX), (tl.program_id(0) // strips).to(INDEX)
    group, column = tl.arange(0, GROUPS)[:, None], tl.arange(0, COLUMNS)[None, :]
    first_step, lane = (chunk * GROUPS + group) * RUN, strip * COLUMNS + column
    in_row = lane < LANES
    # Added to a row of pointers, this gives it the tile's layout, which spares a pass through shared memory.
    each_group = tl.zeros_like(group)

    if WINDOW > 0:
        slots = workspace + strip * chunks * COLUMNS + column
        prefetch(slots + chunk * COLUMNS)

    first = (first_step == 0) & in_row
    running = tl.load(state + lane * state_stride + each_group, mask=first, other=0.0).to(tl.float32)
    prefixes = ()
    for i in tl.static_range(RUN):
        step = first_step + i
        row = steps - 1 - step if REVERSE else step
        running += tl.load(source + row * DOWN + lane * ACROSS, mask=(step < steps) & in_row, other=0.0)
        prefixes = prefixes + (running,)  # type: ignore[assignment]  # noqa: RUF005

    if WINDOW > 0:
        total = tl.sum(running, 0, keep_dims=True)
        closes_window = chunk % WINDOW == WINDOW - 1
        if not closes_window:
            publish_sums(slots + chunk * COLUMNS, total, epoch)
    # This is done between publishing and waiting, while the other blocks' sums are on their way.
    _, before = tl.associative_scan((running, tl.zeros_like(running)), 0, _join)
    if WINDOW > 0:
        earlier = chunk - chunk % WINDOW - 1 + tl.arange(0, WINDOW)[:, None]
        carry = tl.sum(
            wait_for_sums(slots + earlier * COLUMNS, (earlier >= 0) & (earlier < chunk), epoch), 0, keep_dims=True
        )
        if closes_window:
            publish_sums(slots + chunk * COLUMNS, carry + total, epoch)
        before += carry

    for i in tl.static_range(RUN):
        step = first_step + i
        row = steps - 1 - step if REVERSE else step
        values = (before + prefixes[i]).to(out.dtype.element_ty)
        tl.store(out + row * LANES + lane, values, mask=(step < steps) & in_row)
    # Steps past the end added zero, so the tile's very last sum is the final state.
    tl.store(final + lane + each_group, values, mask=(first_step == (chunks * GROUPS - 1) * RUN) & in_row)


def _plan(steps: int, lanes: int) -> _Plan:
    vector, width, size = math.gcd(lanes, 4), power_of_two(lanes), power_of_two(steps * lanes)
    if steps <= 1024:
        # A tile spans every step, so no block waits for another.
        run = min(power_of_two(steps), 4 if steps <= 512 else 16)
        groups = power_of_two(ceil_div(steps, run))
        columns = min(width, max(min(width // BLOCKS, 8 * vector), 8, 128 * vector // groups))
        return _Plan(columns, groups, run, min(max(groups * columns // vector // 32, 1), 16))
    if lanes >= 128:
        return _Plan(32, 4 * vector, min(max(size // BLOCKS // 256 // vector, 4), 64 // vector), 4)
    # With few lanes all tiles are in one chain, so they grow to keep it short.
    tile, columns = min(max(size // BLOCKS, 1024), 16384), min(width, 16)
    threads = max(tile // 32, 128)
    return _Plan(columns, threads * vector // columns, tile // (threads * vector), threads // 32)


@per_layout
def _launch(state: torch.Tensor, source: torch.Tensor, reverse: bool) -> tuple[Launch, int]:
    """Returns the launch, and the number of workspace slots that it needs."""
    steps, lanes = source.shape
    plan = _plan(steps, lanes)
    strips, chunks = ceil_div(lanes, plan.columns), ceil_div(steps, plan.groups * plan.run)
    threads = 32 * plan.warps
    window = max(min(power_of_two(chunks), 16 * threads // plan.columns), threads // plan.columns, 2) * (chunks > 1)
    launch = Launch(
        _scan, strips * chunks, steps, state.stride(0), lanes, *source.stride(), reverse, plan.columns, plan.groups,
        plan.run, window, index_type(state, source), warps=plan.warps,
    )  # fmt: skip
    return launch, strips * chunks * plan.columns if window else 0


@replayed
def ai__onnx__Scan_kernel_impl(
    initial_state: torch.Tensor, scan_input: torch.Tensor, reverse: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    require_float32_sums(scan_input)
    out = torch.empty_like(scan_input, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return initial_state.clone(), out
    final = out.new_empty(out.shape[1:])
    state, source = initial_state.reshape(final.numel()), scan_input.reshape(len(out), -1)
    launch, words = _launch(state, source, bool(reverse))
    launch(final, out, state, source, *claim_workspace(words, out.device))
    return final, out
