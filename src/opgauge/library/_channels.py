"""Two sums over each channel of an image, for batch norm, with the image read once.

A block keeps a tile of its channel in registers. If the channel needs several blocks, they post their sums and wait
for each other's. Where too many would have to wait, or channels lie innermost, there are three launches instead: the
tiles' sums, their totals, and the rest.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opgauge.library._addressing import index_type, vector_width
from opgauge.library._board import claim_board, collect, post, prefetch
from opgauge.library._launch import Launch, multiprocessors
from opgauge.library._sizes import ceil_div, merge_dims, power_of_two

ALONE, TOGETHER, SUMS, REST = (tl.constexpr(stage) for stage in range(4))
# The kernels' arguments that say where tiles lie. They are all counted in vectors.
PLACES = ["tag", "splits", "share", "count", "inner", "magic", "shift", "channels"]
TOTAL_BLOCK = 1024
# More blocks fit at once, and so more loads are under way, than with what the compiler would take.
REGISTERS = 64
SCALAR_REGISTERS = 80
COLUMNS, NARROW_COLUMNS = 64, 16


class Tiling(NamedTuple):
    """In half-precision elements: the most for a block alone with its channel, a tile, and a thread's share."""

    alone: int
    tile: int
    per_thread: int


class Channels(NamedTuple):
    # For each input, whether it must first be copied into the output's layout.
    copies: tuple[bool, ...]
    first: Launch
    total: Launch | None
    rest: Launch | None
    scratch: int

    def __call__(self, out: Tensor, inputs: Sequence[Tensor], *others: Any) -> None:
        if True in self.copies:
            inputs = [
                torch.empty_like(out).copy_(each) if copy else each
                for each, copy in zip(inputs, self.copies, strict=True)
            ]
        if self.total is None or self.rest is None:
            self.first(out, *inputs, *others, *claim_board(self.scratch, out.device))
            return
        sums = out.new_empty(self.scratch, dtype=torch.float32)
        self.first(out, *inputs, *others, sums, 0)
        self.total(sums)
        self.rest(out, *inputs, *others, sums, 0)


class _Layout(NamedTuple):
    """`groups` of channels, each `rows` of `width` elements. A planar group is one channel."""

    is_planar: bool
    groups: int
    rows: int
    width: int
    vector: int
    # The vectors in a contiguous run.
    inner: int
    # Each tensor's strides between runs and between groups.
    strides: list[tuple[int, int]]


def plan_channels(
    kernel: Any, out: Tensor, inputs: Sequence[Tensor], tiling: Tiling, *flags: Any, sums: bool = True,
    centred: bool = False,
) -> Channels:  # fmt: skip
    """`centred` says that the second sum is of squares about each tile's own mean."""
    channels = out.shape[1]
    positions = out.numel() // channels
    if positions >= 2**31 - 2**20:
        raise NotImplementedError("a channel has 2^31 elements")
    inner = 1 if out.stride(1) == 1 and channels > 1 else out.shape[2:].numel()
    own, *steps = (_steps(each, inner) for each in (out, *inputs))
    assert own is not None
    layout = _layout(out, inner, [own, *(each or own for each in steps)], tiling)
    if layout.vector == 1 or out.element_size() > 2:
        # A scalar keeps an address of its own, and a float32 fills a register.
        tiling = Tiling(*(each // 2 for each in tiling))
    # Blocks that wait for each other must all fit at once, even beside another launch like this.
    most_together = multiprocessors(out.device) // 2 if layout.is_planar and out.is_cuda else 1
    splits, share = _split(layout, tiling, most_together) if sums else _even(layout, tiling.tile)
    tile = power_of_two(share) * layout.width
    warps = min(max(tile // tiling.per_thread // 32, min(tile // 256, 4), 1), 32)
    stage = ALONE if splits == 1 or not sums else TOGETHER if splits <= min(most_together, 16 * warps) else SUMS
    registers = SCALAR_REGISTERS if layout.vector == 1 and warps <= 4 else REGISTERS

    shift = (layout.inner - 1).bit_length()
    magic = 2**32 * (2**shift - layout.inner) // layout.inner + 1
    # Odd numbers, so that Triton does not compile anew for those that happen to be multiples of 16.
    strides = tuple(tuple(2 * step // layout.vector + 3 for step in pair) for pair in layout.strides)

    def launch(stage: Any) -> Launch:
        form = (power_of_two(share), layout.width, layout.vector, layout.is_planar, stage.value, 32 * warps)
        return Launch(
            kernel, layout.groups * splits, splits, share, layout.rows, layout.inner, magic, shift,
            channels if layout.is_planar else channels // layout.vector, strides, form, index_type(out, *inputs),
            *flags, warps=warps, registers=registers if layout.is_planar and sums else None,
        )  # fmt: skip

    copies = tuple(each is None for each in steps)
    if stage is not SUMS:
        return Channels(copies, launch(stage), None, None, 2 * layout.groups * splits if stage is TOGETHER else 0)
    total = Launch(_total, channels, splits, share * positions // layout.rows, positions, centred, TOTAL_BLOCK)
    return Channels(copies, launch(SUMS), total, launch(REST), 2 * channels * (splits + 1))


def _layout(out: Tensor, inner: int, strides: list[tuple[int, int]], tiling: Tiling) -> _Layout:
    channels, itemsize = out.shape[1], out.element_size()
    positions = out.numel() // channels
    if inner > 1 or channels == 1:
        vector = vector_width(itemsize, [inner, *(step for pair in strides for step in pair)])
        return _Layout(True, channels, positions // vector, vector, vector, inner // vector, strides)
    vector = vector_width(itemsize, [channels, *(row for row, _ in strides)])
    width = min(power_of_two(channels), NARROW_COLUMNS if positions * NARROW_COLUMNS <= tiling.alone else COLUMNS)
    return _Layout(False, ceil_div(channels, width), positions, width, vector, 1, [(row, width) for row, _ in strides])


def _split(layout: _Layout, tiling: Tiling, most_together: int) -> tuple[int, int]:
    size = layout.rows * layout.width
    if size <= tiling.alone:
        return 1, layout.rows
    fits_if_doubled = tiling.tile * most_together < size <= 2 * tiling.tile * most_together
    return _even(layout, 2 * tiling.tile if fits_if_doubled else tiling.tile)


def _even(layout: _Layout, tile: int) -> tuple[int, int]:
    """The blocks of a group, and the rows of each."""
    share = ceil_div(layout.rows, ceil_div(layout.rows, tile // layout.width))
    return ceil_div(layout.rows, share), share


def _steps(tensor: Tensor, inner: int) -> tuple[int, int] | None:
    """The strides between a channel's runs of `inner` contiguous elements, and between channels; if it has such."""
    plane = tensor.stride(1) if tensor.shape[1] > 1 else 0
    shape, strides = ([each[0], *each[2:]] for each in (tensor.shape, tensor.stride()))
    if inner == 1:
        walk = merge_dims(shape, strides)
        return (walk.strides[0][0], plane) if len(walk.sizes) == 1 and plane == (tensor.shape[1] > 1) else None
    is_run = merge_dims(shape[1:], strides[1:]) == ((math.prod(shape[1:]),), ((1,),))
    return (strides[0] if shape[0] > 1 else 0, plane) if is_run else None


@triton.jit
def locate(
    splits: tl.tensor, share: tl.tensor, count: tl.tensor, inner: tl.tensor, magic: tl.tensor, shift: tl.tensor,
    channels: tl.tensor, FORM: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This block's place for `offsets`; the mask of its tile; its channels, and the mask of those; its split.

    `FORM` holds a tile's height and width, a vector's width, whether the tile is of one channel, the stage, and the
    number of threads.
    """
    if FORM[3]:
        group, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    else:
        groups = tl.num_programs(0) // splits
        group, split = tl.program_id(0) % groups, tl.program_id(0) // groups
    position = (split * share + tl.arange(0, FORM[0]))[:, None]
    inside = position < tl.minimum((split + 1) * share, count)
    if FORM[3]:
        # Divides by `inner` with a multiplication.
        unsigned = position.to(tl.uint32)
        row = ((tl.umulhi(unsigned, magic.to(tl.uint32)) + unsigned) >> shift.to(tl.uint32)).to(tl.int32)
        channel = group + tl.zeros((1, 1), tl.int32)
        is_channel = channel < channels
    else:
        row, channel = position, (group * FORM[1] + tl.arange(0, FORM[1]))[None, :]
        is_channel = channel < channels * FORM[2]
        inside &= is_channel
    place = (group.to(INDEX), row.to(INDEX), position - row * inner if FORM[3] else tl.zeros_like(position))
    return place, inside, channel, is_channel, split


@triton.jit
def prepare(board: tl.tensor, FORM: tl.constexpr) -> None:
    if FORM[4] == TOGETHER:
        prefetch(board + 2 * tl.program_id(0))


@triton.jit
def offsets(place: tl.tuple, strides: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    vectors = place[0] * ((strides[1] - 3) >> 1) + place[1] * ((strides[0] - 3) >> 1) + place[2]
    return vectors * FORM[2] + tl.arange(0, FORM[1])[None, :]


@triton.jit
def elements(vectors: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """How many of one channel's are in that many rows of a tile."""
    return (vectors * FORM[2] if FORM[3] else vectors).to(tl.float32)


@triton.jit
def tile_sum(values: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(values, 1, keep_dims=True) if FORM[3] else values, 0, keep_dims=True)


@triton.jit
def channel_sums(
    first: tl.tensor, second: tl.tensor, board: tl.tensor, tag: tl.tensor, channel: tl.tensor, is_channel: tl.tensor,
    split: tl.tensor, splits: tl.tensor, share: tl.tensor, count: tl.tensor, needs_them: tl.tensor, FORM: tl.constexpr,
    CENTRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """From the tile's two sums to the channel's. They mean nothing in the stage `SUMS`, or without `needs_them`."""
    if FORM[4] == TOGETHER:
        slots = board + (tl.program_id(0) - split) * 2
        pair = tl.arange(0, 2)[None, :]
        post(slots + 2 * split + pair, tl.where(pair == 0, first, second), tag)
        if needs_them:
            word = tl.arange(0, FORM[5])
            values = collect(slots + word, word < 2 * splits, tag)
            is_first = (word % 2 == 0) & (word < 2 * splits)
            total = tl.sum(tl.where(is_first, values, 0.0))
            spread = 0.0
            if CENTRED:
                size = elements(tl.minimum(share, count - word // 2 * share), FORM)
                gap = values / size - total / elements(count, FORM)
                spread = size * gap * gap
            first = total + tl.zeros_like(first)
            second = tl.sum(tl.where(is_first, spread, values)) + tl.zeros_like(second)
    elif FORM[4] == SUMS:
        sums = board + channel.to(tl.int64) * 2 * (splits + 1) + split
        tl.store(sums, first, mask=is_channel)
        tl.store(sums + splits + 1, second, mask=is_channel)
    elif FORM[4] == REST:
        totals = board + channel.to(tl.int64) * 2 * (splits + 1) + splits
        first, second = tl.load(totals, mask=is_channel), tl.load(totals + splits + 1, mask=is_channel)
    return first, second


@triton.jit(do_not_specialize=["splits", "share", "count"])
def _total(
    sums: tl.tensor, splits: tl.tensor, share: tl.tensor, count: tl.tensor, CENTRED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each of a channel's two rows of sums gets its total at its end."""
    firsts = sums + tl.program_id(0).to(tl.int64) * 2 * (splits + 1)
    seconds, lane = firsts + splits + 1, tl.arange(0, BLOCK)
    first, second = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, splits, BLOCK):
        first += tl.load(firsts + start + lane, mask=start + lane < splits, other=0.0)
        second += tl.load(seconds + start + lane, mask=start + lane < splits, other=0.0)
    total = tl.sum(first)
    if CENTRED:
        for start in range(0, splits, BLOCK):
            split = start + lane
            size = tl.minimum(share, count - split * share).to(tl.float32)
            gap = tl.load(firsts + split, mask=split < splits, other=0.0) / size - total / count
            second += tl.where(split < splits, size * gap * gap, 0.0)
    tl.store(firsts + splits, total)
    tl.store(seconds + splits, tl.sum(second))
