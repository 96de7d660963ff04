"""These helpers tile an image by channel, and compute two sums over each channel, for batch norm.

A block keeps one tile in registers. The tile is part of one channel or, if channels are innermost, of a group of up to
64. A channel's tiles are called its splits. There are three ways to get from the tiles' sums to the channel's:

- SINGLE_BLOCK: one tile holds the whole channel, so its sums are the channel's.
- COOPERATIVE: the channel's blocks publish their sums in the look-back workspace, and wait for each other's. On a part
  of a GPU, some of them may have no room to start. So a block that has waited long computes the missing sums itself.
- PARTIAL_SUMS, then FINISH: one launch stores each tile's sums, a second adds them up, and a third loads the tiles
  again. This is for channels that are innermost, or that need too many blocks to be resident at once.

The kernels take a tuple `CONFIG`. It holds a tile's height and width, a vector's width, whether the tile is of one
channel, the stage from the list above, and the number of threads.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import index_type, vector_width
from .._common.launch import Launch, multiprocessors
from .._common.lookback import claim_workspace, poll_for_sums, prefetch, publish_sums
from .._common.sizes import ceil_div, merge_dims, power_of_two

SINGLE_BLOCK, COOPERATIVE, PARTIAL_SUMS, FINISH = (tl.constexpr(stage) for stage in range(4))
# Triton must not specialize on these arguments. A channel has `splits` tiles, each `share` of its `count` rows, and
# contiguous runs of `inner` vectors. `magic` and `shift` divide by `inner`.
UNSPECIALIZED = ["epoch", "splits", "share", "count", "inner", "magic", "shift", "channels"]
TOTAL_BLOCK = 1024
# With registers capped below what the compiler would take, more blocks fit at once, and more loads are in flight.
REGISTERS = 64
SCALAR_REGISTERS = 80
COLUMNS, NARROW_COLUMNS = 64, 16
# The polls after which a block stops waiting. Each is a trip to the L2, and a block needs only a few of those to end.
PATIENCE = tl.constexpr(256)


class Tiling(NamedTuple):
    """A tiling gives the sizes of tiles that suit one kernel, in half-precision elements."""

    # The largest channel that one block takes whole.
    single_block: int
    # The size of each tile of a larger channel.
    tile: int
    per_thread: int


class ChannelsPlan(NamedTuple):
    """A plan is the one launch, or the three, that run a kernel over the channels of an image."""

    # For each input, whether it must first be copied into the output's layout.
    copies: tuple[bool, ...]
    first: Launch
    total: Launch | None
    finish: Launch | None
    # The number of workspace slots that one launch needs, or of float32 sums that three need.
    scratch: int

    def __call__(self, out: Tensor, inputs: Sequence[Tensor], *others: Any) -> None:
        if True in self.copies:
            inputs = [
                torch.empty_like(out).copy_(each) if copy else each
                for each, copy in zip(inputs, self.copies, strict=True)
            ]
        if self.total is None or self.finish is None:
            self.first(out, *inputs, *others, *claim_workspace(self.scratch, out.device))
            return
        sums = out.new_empty(self.scratch, dtype=torch.float32)
        self.first(out, *inputs, *others, sums, 0)
        self.total(sums)
        self.finish(out, *inputs, *others, sums, 0)


class _Layout(NamedTuple):
    """A layout sees an image as `groups` of channels, each `rows` x `width` elements. A planar group is one channel."""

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
) -> ChannelsPlan:  # fmt: skip
    """Plans the launches of `kernel`, whose last arguments are `flags`.

    `sums` says whether it needs the channels' sums at all. `centred` says that the second sum is of squares about each
    tile's own mean.
    """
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
    most_cooperating = _most_cooperating(layout, out.device)
    splits, share = _split(layout, tiling, most_cooperating) if sums else _even(layout, tiling.tile)
    tile = power_of_two(share) * layout.width
    warps = min(max(tile // tiling.per_thread // 32, min(tile // 256, 4), 1), 32)
    stage = (
        SINGLE_BLOCK
        if splits == 1 or not sums
        else COOPERATIVE
        if splits <= min(most_cooperating, 16 * warps)
        else PARTIAL_SUMS
    )
    registers = SCALAR_REGISTERS if layout.vector == 1 and warps <= 4 else REGISTERS

    shift = (layout.inner - 1).bit_length()
    magic = 2**32 * (2**shift - layout.inner) // layout.inner + 1
    # Strides are encoded as odd numbers, so that Triton does not compile anew when they happen to be multiples of 16.
    strides = tuple(tuple(2 * step // layout.vector + 3 for step in pair) for pair in layout.strides)

    def launch(stage: Any) -> Launch:
        config = (power_of_two(share), layout.width, layout.vector, layout.is_planar, stage.value, 32 * warps)
        return Launch(
            kernel, layout.groups * splits, splits, share, layout.rows, layout.inner, magic, shift,
            channels if layout.is_planar else channels // layout.vector, strides, config, index_type(out, *inputs),
            *flags, warps=warps, registers=registers if layout.is_planar and sums else None,
        )  # fmt: skip

    copies = tuple(each is None for each in steps)
    if stage is not PARTIAL_SUMS:
        return ChannelsPlan(
            copies, launch(stage), None, None, 2 * layout.groups * splits if stage is COOPERATIVE else 0
        )
    total = Launch(
        _add_partial_sums, channels, splits, share * positions // layout.rows, positions, centred, TOTAL_BLOCK
    )
    return ChannelsPlan(copies, launch(PARTIAL_SUMS), total, launch(FINISH), 2 * channels * (splits + 1))


def _most_cooperating(layout: _Layout, device: torch.device) -> int:
    """Blocks that wait for each other should all fit at once, even beside another launch like this.

    On a CPU they never do, since Triton's interpreter runs one at a time.
    """
    return multiprocessors(device) // 2 if layout.is_planar and device.type != "cpu" else 1


def _layout(out: Tensor, inner: int, strides: list[tuple[int, int]], tiling: Tiling) -> _Layout:
    channels, itemsize = out.shape[1], out.element_size()
    positions = out.numel() // channels
    if inner > 1 or channels == 1:
        vector = vector_width(itemsize, [inner, *(step for pair in strides for step in pair)])
        return _Layout(True, channels, positions // vector, vector, vector, inner // vector, strides)
    vector = vector_width(itemsize, [channels, *(row for row, _ in strides)])
    width = min(
        power_of_two(channels), NARROW_COLUMNS if positions * NARROW_COLUMNS <= tiling.single_block else COLUMNS
    )
    return _Layout(False, ceil_div(channels, width), positions, width, vector, 1, [(row, width) for row, _ in strides])


def _split(layout: _Layout, tiling: Tiling, most_cooperating: int) -> tuple[int, int]:
    """Returns the number of blocks for a group, and the number of rows that each takes."""
    size = layout.rows * layout.width
    if size <= tiling.single_block:
        return 1, layout.rows
    fits_if_doubled = tiling.tile * most_cooperating < size <= 2 * tiling.tile * most_cooperating
    return _even(layout, 2 * tiling.tile if fits_if_doubled else tiling.tile)


def _even(layout: _Layout, tile: int) -> tuple[int, int]:
    """Divides a group's rows evenly among tiles of at most this size. Returns the blocks, and the rows of each."""
    share = ceil_div(layout.rows, ceil_div(layout.rows, tile // layout.width))
    return ceil_div(layout.rows, share), share


def _steps(tensor: Tensor, inner: int) -> tuple[int, int] | None:
    """Returns the strides between a channel's runs of `inner` contiguous elements, and between channels, or None."""
    plane = tensor.stride(1) if tensor.shape[1] > 1 else 0
    shape, strides = ([each[0], *each[2:]] for each in (tensor.shape, tensor.stride()))
    if inner == 1:
        loops = merge_dims(shape, strides)
        return (loops.strides[0][0], plane) if len(loops.sizes) == 1 and plane == (tensor.shape[1] > 1) else None
    is_run = merge_dims(shape[1:], strides[1:]) == ((math.prod(shape[1:]),), ((1,),))
    return (strides[0] if shape[0] > 1 else 0, plane) if is_run else None


@triton.jit
def locate(block: tl.tensor, sizes: tl.tuple, CONFIG: tl.constexpr, INDEX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a block's place for `offsets`, its tile's mask, its channels, their mask, and its split."""
    splits, share, count, inner, magic, shift, channels = sizes
    if CONFIG[3]:
        group, split = block // splits, block % splits
    else:
        groups = tl.num_programs(0) // splits
        group, split = block % groups, block // groups
    position = (split * share + tl.arange(0, CONFIG[0]))[:, None]
    inside = position < tl.minimum((split + 1) * share, count)
    if CONFIG[3]:
        # Divides by `inner` with a multiplication.
        unsigned = position.to(tl.uint32)
        row = ((tl.umulhi(unsigned, magic.to(tl.uint32)) + unsigned) >> shift.to(tl.uint32)).to(tl.int32)
        channel = group + tl.zeros((1, 1), tl.int32)
        is_channel = channel < channels
    else:
        row, channel = position, (group * CONFIG[1] + tl.arange(0, CONFIG[1]))[None, :]
        is_channel = channel < channels * CONFIG[2]
        inside &= is_channel
    place = (group.to(INDEX), row.to(INDEX), position - row * inner if CONFIG[3] else tl.zeros_like(position))
    return place, inside, channel, is_channel, split


@triton.jit
def prefetch_slots(workspace: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG[4] == COOPERATIVE:
        prefetch(workspace + 2 * tl.program_id(0))


@triton.jit
def offsets(place: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the offsets of a tile's elements in a tensor. The strides come encoded as `2 * stride + 3`."""
    vectors = place[0] * ((strides[1] - 3) >> 1) + place[1] * ((strides[0] - 3) >> 1) + place[2]
    return vectors * CONFIG[2] + tl.arange(0, CONFIG[1])[None, :]


@triton.jit
def elements(vectors: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns how many elements of one channel are in that many rows of a tile."""
    return (vectors * CONFIG[2] if CONFIG[3] else vectors).to(tl.float32)


@triton.jit
def tile_sum(values: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Sums a tile for each of its channels."""
    return tl.sum(tl.sum(values, 1, keep_dims=True) if CONFIG[3] else values, 0, keep_dims=True)


@triton.jit
def load_tiles(
    block: tl.tensor, images: tl.tuple, strides: tl.tuple, sizes: tl.tuple, CONFIG: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a block's tile of each image, with what `locate` says of it. `strides` starts with the output's."""
    where, tiles = locate(block, sizes, CONFIG, INDEX), ()
    for i in tl.static_range(len(images)):
        tiles = tiles + (tl.load(images[i] + offsets(where[0], strides[i + 1], CONFIG), mask=where[1], other=0.0),)  # type: ignore[assignment]  # noqa: RUF005
    return tiles, where


@triton.jit
def _publish(slots: tl.tensor, sums: tl.tuple, epoch: tl.tensor) -> None:
    pair = tl.arange(0, 2)[None, :]
    publish_sums(slots + pair, tl.where(pair == 0, sums[0], sums[1]), epoch)


@triton.jit
def publish_missing_sums(
    images: tl.tuple, strides: tl.tuple, sizes: tl.tuple, mean: tl.tensor, workspace: tl.tensor, epoch: tl.tensor,
    TILE_SUMS: tl.constexpr, CONFIG: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes the sums of each block of this channel that has not published them. This block then starts again.

    `TILE_SUMS` is what those blocks would use, so the results do not depend on who computed them. It returns the
    block's own number in a form that the compiler cannot foresee, which keeps it from holding on to the first attempt's
    values, in registers that the usual path needs.
    """
    first, word = tl.program_id(0) // sizes[0] * sizes[0], tl.arange(0, CONFIG[5])
    missing = poll_for_sums(workspace + 2 * first + word, word < 2 * sizes[0], epoch, 1)[1]
    while missing < CONFIG[5]:
        block = first + missing // 2
        loaded = load_tiles(block, images, strides, sizes, CONFIG, INDEX)
        _publish(workspace + 2 * block, TILE_SUMS(loaded, sizes, mean, CONFIG), epoch)
        tl.debug_barrier()
        missing = poll_for_sums(workspace + 2 * first + word, word < 2 * sizes[0], epoch, 1)[1]
    return tl.program_id(0) + (missing - CONFIG[5])


@triton.jit
def channel_sums(
    sums: tl.tuple, workspace: tl.tensor, epoch: tl.tensor, channel: tl.tensor, is_channel: tl.tensor, split: tl.tensor,
    sizes: tl.tuple, needs_them: tl.tensor, CONFIG: tl.constexpr, CENTRED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Turns the tile's two sums into the channel's, and says whether it got them all before its patience ran out.

    The results mean nothing in the stage PARTIAL_SUMS, or in a block for which `needs_them` is false.
    """
    first, second = sums
    splits, share, count, is_whole = sizes[0], sizes[1], sizes[2], tl.full((), True, tl.int1)
    if CONFIG[4] == COOPERATIVE:
        slots = workspace + (tl.program_id(0) - split) * 2
        _publish(slots + 2 * split, sums, epoch)
        if needs_them:
            word = tl.arange(0, CONFIG[5])
            values, missing = poll_for_sums(slots + word, word < 2 * splits, epoch, PATIENCE)
            is_whole = missing == CONFIG[5]
            is_first = (word % 2 == 0) & (word < 2 * splits)
            total = tl.sum(tl.where(is_first, values, 0.0))
            spread = 0.0
            if CENTRED:
                size = elements(tl.minimum(share, count - word // 2 * share), CONFIG)
                gap = values / size - total / elements(count, CONFIG)
                spread = size * gap * gap
            first = total + tl.zeros_like(first)
            second = tl.sum(tl.where(is_first, spread, values)) + tl.zeros_like(second)
    elif CONFIG[4] == PARTIAL_SUMS:
        sums = workspace + channel.to(tl.int64) * 2 * (splits + 1) + split
        tl.store(sums, first, mask=is_channel)
        tl.store(sums + splits + 1, second, mask=is_channel)
    elif CONFIG[4] == FINISH:
        totals = workspace + channel.to(tl.int64) * 2 * (splits + 1) + splits
        first, second = tl.load(totals, mask=is_channel), tl.load(totals + splits + 1, mask=is_channel)
    return first, second, is_whole


@triton.jit(do_not_specialize=["splits", "share", "count"])
def _add_partial_sums(
    sums: tl.tensor, splits: tl.tensor, share: tl.tensor, count: tl.tensor, CENTRED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds up each of a channel's two rows of partial sums, and stores the total at the row's end."""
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
