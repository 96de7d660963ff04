"""One launch and one pass: reads the input once and writes the output once.

Each block sums a tile, posts the sum, and adds up what the blocks before it posted, all in one wide
read and in a fixed order. The last block of each window posts its running total instead, so no block
looks back further than one window. Like CUB's scan, it relies on blocks starting in order.
"""

import math
import threading
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opgauge.library._addressing import index_type
from opgauge.library._sizes import ceil_div, power_of_two

LAST_TAG = 2**31 - 1
# About one for each multiprocessor of a large GPU.
BLOCKS = 128


class _Plan(NamedTuple):
    """A tile is `groups` x `run` steps of `columns` lanes. One thread adds up a run by itself."""

    columns: int
    groups: int
    run: int
    warps: int


class _Board:
    """Where blocks post their sums, each in one 64-bit word with the tag of its launch.

    So a reader needs no fence, and a launch need not wait for another that clears the board.
    """

    def __init__(self, words: int, device: torch.device) -> None:
        self.words = torch.zeros(words, dtype=torch.int64, device=device)
        self.tag = 0


# Launches on one stream take turns, so they can share a board.
_boards: dict[tuple[torch.device, int], _Board] = {}
_boards_lock = threading.Lock()


def _claim_board(words: int, device: torch.device) -> tuple[torch.Tensor, int]:
    # A graph replays one tag for ever, so it has to clear a board of its own.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return _Board(words, device).words, 1
    key = (device, torch.cuda.current_stream(device).cuda_stream)
    with _boards_lock:
        board = _boards.get(key)
        if board is None or board.words.numel() < words or board.tag == LAST_TAG:
            board = _boards[key] = _Board(power_of_two(words), device)
        board.tag += 1
        return board.words, board.tag


@triton.jit
def _post(slots: tl.tensor, sums: tl.tensor, tag: tl.tensor) -> None:
    bits = sums.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(slots, (tag.to(tl.int64) << 32) | bits, cache_modifier=".cg")


@triton.jit
def _collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> tl.tensor:
    blank = tag.to(tl.int64) << 32
    words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    while tl.max(((words >> 32) != tag).to(tl.int32)) != 0:
        words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    return tl.sum(words.to(tl.int32).to(tl.float32, bitcast=True), 0, keep_dims=True)


@triton.jit
def _join(
    left_through: tl.tensor, left_before: tl.tensor, right_through: tl.tensor, right_before: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Scans with and without each element. Subtracting it afterwards would turn infinities into NaN."""
    return left_through + right_through, left_through + right_before


@triton.jit(do_not_specialize=["tag", "steps"])
def _scan(
    final: tl.tensor, out: tl.tensor, state: tl.tensor, source: tl.tensor, board: tl.tensor, tag: tl.tensor,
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

    first = (first_step == 0) & in_row
    running = tl.load(state + lane * state_stride + each_group, mask=first, other=0.0).to(tl.float32)
    prefixes = ()
    for i in tl.static_range(RUN):
        step = first_step + i
        row = steps - 1 - step if REVERSE else step
        running += tl.load(source + row * DOWN + lane * ACROSS, mask=(step < steps) & in_row, other=0.0)
        prefixes = prefixes + (running,)  # type: ignore[assignment]  # noqa: RUF005

    if WINDOW > 0:
        slots = board + strip * chunks * COLUMNS + column
        total = tl.sum(running, 0, keep_dims=True)
        closes_window = chunk % WINDOW == WINDOW - 1
        if not closes_window:
            _post(slots + chunk * COLUMNS, total, tag)
    # Done between posting and collecting, while the other blocks' sums are on their way.
    _, before = tl.associative_scan((running, tl.zeros_like(running)), 0, _join)
    if WINDOW > 0:
        earlier = chunk - chunk % WINDOW - 1 + tl.arange(0, WINDOW)[:, None]
        carry = _collect(slots + earlier * COLUMNS, (earlier >= 0) & (earlier < chunk), tag)
        if closes_window:
            _post(slots + chunk * COLUMNS, carry + total, tag)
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


def ai__onnx__Scan_kernel_impl(
    initial_state: torch.Tensor, scan_input: torch.Tensor, reverse: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    if scan_input.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise NotImplementedError(f"sums are kept in float32, which cannot hold {scan_input.dtype}")
    steps, lanes = scan_input.shape[0], math.prod(scan_input.shape[1:])
    out = torch.empty_like(scan_input, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return initial_state.clone(), out
    final = torch.empty(scan_input.shape[1:], dtype=out.dtype, device=out.device)
    state, source = initial_state.reshape(lanes), scan_input.reshape(steps, lanes)
    plan = _plan(steps, lanes)
    strips, chunks = ceil_div(lanes, plan.columns), ceil_div(steps, plan.groups * plan.run)
    board, tag, window = None, 0, 0
    if chunks > 1:
        board, tag = _claim_board(strips * chunks * plan.columns, out.device)
        # At least a word a thread: two threads that polled one word could disagree on whether it is there.
        threads = 32 * plan.warps
        window = max(min(power_of_two(chunks), 16 * threads // plan.columns), threads // plan.columns, 2)
    _scan[(strips * chunks,)](
        final, out, state, source, board, tag, steps, state.stride(0), lanes, *source.stride(),
        bool(reverse), plan.columns, plan.groups, plan.run, window, index_type(out, source), num_warps=plan.warps,
    )  # fmt: skip
    return final, out
