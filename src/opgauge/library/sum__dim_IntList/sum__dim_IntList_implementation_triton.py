"""This kernel sums over any dimensions in one launch, in a fixed order and with no atomics.

A block's tile is some of the sums by some of their terms, with its vectors along whichever is contiguous. It loops over
the terms, eight tiles at a time. Where there are too few sums to fill the device, several blocks share each sum. They
publish their parts in the look-back workspace, and the last one adds them up.

It reads the input once and writes the output once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES, index_type
from .._common.hints import all_hinted, extent, hinted, offset_in
from .._common.launch import Launch, multiprocessors, per_layout
from .._common.lookback import WORDS_PER_THREAD, claim_workspace, prefetch, publish_sums, wait_for_sums
from .._common.replay import replayed
from .._common.sizes import LoopNest, ceil_div, merge_dims, power_of_two
from .arguments import summed_dims, summed_dtype

# The number of vectors that a thread loads before it waits for any.
UNROLL = 8
# With that many loads each, this many threads on a multiprocessor keep the memory busy.
THREADS_PER_SM = 1024
THREADS = 128
# A block takes at least this many neighbouring vectors.
STRIP_VECTORS = 4
# Up to this many rounds of loads, one block is done sooner than several can exchange their sums.
FEW_STEPS = 2


@triton.jit(do_not_specialize=["epoch", "splits", "share"])
def _sum(
    out: tl.tensor, source: tl.tensor, workspace: tl.tensor, epoch: tl.tensor, splits: tl.tensor, share: tl.tensor,
    kept: tl.tuple, summed: tl.tuple, SUMS: tl.constexpr, TERMS: tl.constexpr, WINDOW: tl.constexpr,
    UNROLL: tl.constexpr, ADDED: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`kept` and `summed` each hold a count, sizes and the source's strides. `kept` has the output's strides too."""
    strip, split = tl.program_id(0).to(INDEX), 0
    if WINDOW > 0:
        strips = tl.cdiv(extent(kept[0]), SUMS)
        strip, split = strip % strips, strip // strips
        slots = workspace + strip * splits * SUMS + tl.arange(0, SUMS)
        prefetch(slots + split * SUMS)
    place = strip * SUMS + tl.arange(0, SUMS)
    is_sum = place < extent(kept[0])
    starts = source + offset_in(place, kept[1], kept[2])[:, None]
    sums = tl.zeros((SUMS, TERMS), ADDED)
    for step in range(share):
        loaded = ()
        for i in tl.static_range(UNROLL):
            term = (tl.cast(step * splits + split, INDEX) * UNROLL + i) * TERMS + tl.arange(0, TERMS)
            inside = is_sum[:, None] & (term < extent(summed[0]))[None, :]
            values = tl.load(starts + offset_in(term, summed[1], summed[2])[None, :], mask=inside, other=0)
            loaded = loaded + (values,)  # type: ignore[assignment]  # noqa: RUF005
        for i in tl.static_range(UNROLL):
            sums += loaded[i].to(out.dtype.element_ty).to(ADDED)
    total = tl.sum(sums, 1)
    if WINDOW > 0:
        if split < splits - 1:
            publish_sums(slots + split * SUMS, total, epoch)
            return
        earlier = tl.arange(0, WINDOW)[None, :]
        total += tl.sum(wait_for_sums(slots[:, None] + earlier * SUMS, earlier < split, epoch), 1)
    tl.store(out + offset_in(place, kept[1], kept[3]), total, mask=is_sum)


class _Plan(NamedTuple):
    """A plan is the output's shape and dtype, the launch unless the input is empty, and its workspace slots."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    launch: Launch | None
    words: int


def _loop_nest(shape: Sequence[int], *strides: Sequence[int]) -> LoopNest:
    """Merges dimensions, and gives a single element strides of 0, which spoil no alignment."""
    return merge_dims(shape, *strides) if math.prod(shape) > 1 else LoopNest((1,), ((0,),) * len(strides))


def _tile(kept: LoopNest, summed: LoopNest, vector: int, threads: int) -> tuple[int, int, int]:
    """Returns a tile's number of sums, its number of terms, and its warps. A tile has one vector for each thread.

    No more threads share a sum than it takes to fill the device, since their parts must be added up in the end.
    """
    count, length = math.prod(kept.sizes), math.prod(summed.sizes)
    kept_step, summed_step = (loops.strides[0][-1] or math.inf for loops in (kept, summed))
    along, other = (summed, kept) if summed_step < kept_step or count == 1 else (kept, summed)
    *outer, step = along.strides[0]
    vector = math.gcd(vector, along.sizes[-1], *outer, *other.strides[0]) if step == 1 else 1
    if along is summed:
        loads = 2 if count * length < vector * threads else UNROLL
        least = min(power_of_two(length // vector), STRIP_VECTORS)
        lanes = min(max(power_of_two(ceil_div(length // vector, loads)), least), 2 * THREADS)
        sums = min(power_of_two(count), max(THREADS // lanes, 1))
        return sums, lanes * vector, max(sums * lanes // 32, 1)
    sharing = min(power_of_two(ceil_div(length, UNROLL)), power_of_two(threads * vector // count))
    least = STRIP_VECTORS * (8 // vector if vector < 4 else 1)
    lanes = min(max(THREADS // sharing, least), power_of_two(count // vector))
    terms = min(THREADS // lanes, power_of_two(length))
    return lanes * vector, terms, max(lanes * terms // 32, 1)


@per_layout
def _plan(source: Tensor, dim: tuple[int, ...], keepdim: bool, asked: torch.dtype | None) -> _Plan:
    dims, dtype = summed_dims(source, dim), summed_dtype(source, asked)
    if source.is_complex() or dtype.is_complex or dtype is torch.bool:
        raise NotImplementedError("the sum is complex or boolean")
    ones = [1 if i in dims else size for i, size in enumerate(source.shape)]
    shape = tuple(size for i, size in enumerate(ones) if keepdim or i not in dims)
    if source.numel() == 0:
        return _Plan(shape, dtype, None, 0)
    order = sorted(range(source.dim()), key=lambda i: source.stride(i) or math.inf, reverse=True)
    extents = (source.shape, source.stride(), [math.prod(ones[i + 1 :]) for i in range(len(ones))])
    kept = _loop_nest(*([each[i] for i in order if i not in dims] for each in extents))
    summed = _loop_nest(*([each[i] for i in order if i in dims] for each in extents[:2]))
    count, length = math.prod(kept.sizes), math.prod(summed.sizes)

    vector, threads = VECTOR_BYTES // source.element_size(), THREADS_PER_SM * multiprocessors(source.device)
    sums, terms, warps = _tile(kept, summed, vector, threads)
    unroll = min(ceil_div(length, terms), UNROLL)
    strips, steps = ceil_div(count, sums), ceil_div(length, terms * unroll)
    added = tl.int64 if not dtype.is_floating_point else tl.float64 if dtype is torch.float64 else tl.float32
    most = min(threads // (32 * warps * strips), WORDS_PER_THREAD * 32 * warps // sums)
    share = ceil_div(steps, max(most, 1)) if added is tl.float32 and steps > FEW_STEPS else steps
    splits = ceil_div(steps, share)
    window = max(power_of_two(splits), 32 * warps // sums) if splits > 1 else 0

    def described(loops: LoopNest) -> tuple[object, ...]:
        run = math.gcd(vector, loops.sizes[-1]) if loops.strides[0][-1] == 1 else 1
        sizes = (*all_hinted(loops.sizes[:-1]), hinted(loops.sizes[-1], run))
        return (
            hinted(math.prod(loops.sizes), run),
            sizes,
            all_hinted(loops.strides[0], vector),
            *map(all_hinted, loops.strides[1:]),
        )

    launch = Launch(
        _sum, strips * splits, splits, share, described(kept), described(summed), sums, terms, window, unroll, added,
        index_type(source), warps=warps,
    )  # fmt: skip
    return _Plan(shape, dtype, launch, strips * splits * sums if window else 0)


@replayed
def sum__dim_IntList_kernel_impl(
    self: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    plan = _plan(self, tuple(dim or ()), keepdim, dtype)
    out = self.new_empty(plan.shape, dtype=plan.dtype)
    if plan.launch is None:
        return out.zero_()
    plan.launch(out, self, *claim_workspace(plan.words, self.device))
    return out
