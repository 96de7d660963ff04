"""These are the Triton kernels for batch norm in training on a dense channels-last image, with what may follow it.

Such an image is a matrix with a column for each channel, and no block can hold a whole column. So each pass takes three
launches, of which the last two are programmatic dependent launches:

1. A few persistent blocks go through the image from its end to its start. A thread stays in its columns and keeps their
   sums in registers, so threads exchange nothing until the end.
2. A small launch adds up the blocks' sums in a fixed order, and writes a table of each channel's coefficients.
3. Each block applies those to one tile. These blocks go from the start, which is what the first launch has left in the
   L2. Their loads are on their way while they wait for the table.

The forward pass reads the input twice and writes the output once. The backward pass reads the gradient and the input
twice and writes the input's gradient once. The second reads come from the L2 as far as it holds them.

An activation costs no bytes, since the backward pass computes its argument again. A residual costs one more read, and
the write of its gradient if an activation follows. SiLU's backward pass also reads the residual. ReLU's reads one bit
for each element instead.

Where the channels would not fill a tile's width, several rows of the matrix are taken as one. So a warp reads whole
cache lines in 16-byte vectors, whatever the number of channels.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._activations.functions import silu
from .._common.addressing import VECTOR_BYTES, vector_width
from .._common.column_sums import column_sums
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.hints import extent, hinted
from .._common.launch import Launch, multiprocessors, per_layout, supports_pdl
from .._common.memory_format import CHANNELS_LAST
from .._common.sizes import ceil_div, power_of_two

IDENTITY, RELU, SILU = (tl.constexpr(activation) for activation in range(3))
# The rows of the table of coefficients. The last two are the backward pass's. The blocks' sums follow the table.
MEAN, SCALE, BIAS, LEVEL, SLOPE, TABLE_ROWS = (tl.constexpr(row) for row in range(6))

# A slab has one vector for each thread of a block, and is `LANES` vectors wide. A tile is a stack of slabs.
WARPS = 4
LANES = 8
# There may be at most four, so that the signs of one thread's elements fit in 32 bits.
SLABS = 4
# The forward pass's sums read only one tensor, so they need taller tiles to have as many loads in flight.
STATISTICS_SLABS = 8
PERSISTENT_BLOCKS_PER_SM = 4
# The partial sums that a block of the second launch adds up at a time, and the fewest channels among them.
TOTALS_TILE = 4096
TOTALS_WIDTH = 4


@triton.jit
def _locate(shape: tl.tuple, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the block's place among those of its strip of columns, their number, and its columns.

    Every kernel's `shape` holds hints of a row's length, of the number of rows, and of the number of channels.
    """
    strips = tl.cdiv(extent(shape[0]), WIDTH)
    column = (tl.program_id(0) % strips * WIDTH + tl.arange(0, WIDTH))[None, :]
    return tl.program_id(0) // strips, tl.num_programs(0) // strips, column


@triton.jit
def _rows(slab: tl.tensor, HEIGHT: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return (tl.cast(slab, INDEX) * HEIGHT + tl.arange(0, HEIGHT))[:, None]


@triton.jit
def _slab(
    number: tl.tensor, column: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a slab's elements, and their mask."""
    row = _rows(number, HEIGHT, INDEX)
    return row * extent(shape[0]) + column, (row < extent(shape[1])) & (column < extent(shape[0]))


@triton.jit
def _load_tile(
    source: tl.tensor, tile: tl.tensor, column: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, SLABS: tl.constexpr,
    INDEX: tl.constexpr, EVICTION: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns a tile's slabs. The compiler moves no load above a store, so a kernel first loads all that it needs."""
    slabs = ()
    for i in tl.static_range(SLABS):
        at, inside = _slab(tile * SLABS + i, column, shape, HEIGHT, INDEX)
        slabs = slabs + (tl.load(source + at, mask=inside, other=0.0, eviction_policy=EVICTION),)  # type: ignore[assignment]  # noqa: RUF005
    return slabs


@triton.jit
def _sign_words(
    signs: tl.tensor, tile: tl.tensor, shape: tl.tuple, WIDTH: tl.constexpr, THREADS: tl.constexpr
) -> tl.tensor:
    """Returns a pointer for each thread, to the word that has a bit for each of its elements of this tile."""
    strips = tl.cdiv(extent(shape[0]), WIDTH)
    return signs + (tl.cast(tile, tl.int64) * strips + tl.program_id(0) % strips) * THREADS + tl.arange(0, THREADS)


@triton.jit
def _sign_bits(SLAB: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    return (1 << (SLAB * VECTOR + tl.arange(0, VECTOR)))[None, :]


@triton.jit
def of_channel(values: tl.tensor, channel: tl.tensor, is_channel: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Loads a per-channel parameter as float32, or gives `ABSENT` if there is none."""
    return ABSENT if values is None else tl.load(values + channel, mask=is_channel, other=ABSENT).to(tl.float32)


@triton.jit
def _normalised(centred: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Both passes call this, so that they round alike and agree on every sign."""
    return tl.fma(centred, scale, bias)


@triton.jit
def _through_activation(g: tl.tensor, argument: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == RELU:
        g = tl.where(argument <= 0, 0.0, g)
    elif ACTIVATION == SILU:
        g *= silu(argument)[1]
    return g


@triton.jit
def _joined(counts: tl.tensor, means: tl.tensor, squares: tl.tensor) -> tuple[tl.tensor, ...]:
    """Joins the statistics of parts down the first dimension, by Chan's formula."""
    count = tl.sum(counts, 0, keep_dims=True)
    mean = column_sums(counts * means) / tl.maximum(count, 1.0)
    gaps = means - mean
    return count, mean, column_sums(squares + counts * gaps * gaps)


@triton.jit
def _partial_sums(
    work: tl.tensor, part: tl.tensor, column: tl.tensor, width: tl.tensor, channels: tl.tuple
) -> tl.tensor:
    """Returns pointers into the first matrix of partial sums. The others follow it."""
    return work + TABLE_ROWS * extent(channels) + part * width + column


@triton.jit(do_not_specialize=["tiles"])
def _forward_sums(
    work: tl.tensor, source: tl.tensor, tiles: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    VECTOR: tl.constexpr, SLABS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each thread sums a tile's deviations from its mean so far, and then moves that mean. So nothing cancels."""
    launch_dependents(PDL)
    split, splits, column = _locate(shape, WIDTH)
    counts = tl.zeros((HEIGHT, 1), tl.float32)
    means, squares = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(split, tiles, splits):
        tile = tiles - 1 - step
        x = _load_tile(source, tile, column, shape, HEIGHT, SLABS, INDEX, "")
        means, gaps = tl.where(counts == 0, x[0].to(tl.float32), means), tl.zeros_like(means)
        for i in tl.static_range(SLABS):
            inside = _rows(tile * SLABS + i, HEIGHT, INDEX) < extent(shape[1])
            gap = tl.where(inside, x[i].to(tl.float32) - means, 0.0)
            gaps += gap
            squares += gap * gap
            counts += inside.to(tl.float32)
        move = gaps * (1 / tl.maximum(counts, 1.0))
        means += move
        squares -= gaps * move
    size, mean, square = _joined(counts, means, squares)
    length = extent(shape[0])
    own = _partial_sums(work, split, column, length, shape[2])
    tl.store(own, mean, mask=column < length)
    tl.store(own + splits * length, square, mask=column < length)
    tl.store(own + 2 * splits * length, size, mask=column < length)


@triton.jit(do_not_specialize=["parts"])
def _forward_totals(
    work: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,
    saved_mean: tl.tensor, saved_invstd: tl.tensor, momentum: tl.tensor, eps: tl.tensor, parts: tl.tensor,
    channels: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    width, channel = extent(channels), (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    is_channel = channel < width
    gamma, beta = of_channel(weight, channel, is_channel, 1.0), of_channel(bias, channel, is_channel, 0.0)
    old_mean, old_var = (
        of_channel(running_mean, channel, is_channel, 0.0),
        of_channel(running_var, channel, is_channel, 1.0),
    )
    counts, means = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    squares = tl.zeros((HEIGHT, WIDTH), tl.float32)
    wait_for_primary(PDL)
    for first in range(0, parts, HEIGHT):
        part = (first + tl.arange(0, HEIGHT))[:, None]
        own, inside = _partial_sums(work, part, channel, width, channels), (part < parts) & is_channel
        gaps = tl.load(own, mask=inside, other=0.0) - means
        squares += tl.load(own + parts * width, mask=inside, other=0.0)
        more = tl.load(own + 2 * parts * width, mask=inside, other=0.0)
        move = gaps * (more / tl.maximum(counts + more, 1.0))
        squares += counts * gaps * move
        means += move
        counts += more
    size, mean, square = _joined(counts, means, squares)
    invstd = 1 / tl.sqrt_rn(square / size + eps)
    tl.store(work + MEAN * width + channel, mean, mask=is_channel)
    tl.store(work + SCALE * width + channel, invstd * gamma, mask=is_channel)
    tl.store(work + BIAS * width + channel, beta, mask=is_channel)
    if saved_mean is not None:
        tl.store(saved_mean + channel, mean, mask=is_channel)
        tl.store(saved_invstd + channel, invstd, mask=is_channel)
    if running_mean is not None:
        tl.store(running_mean + channel, (1 - momentum) * old_mean + momentum * mean, mask=is_channel)
        tl.store(running_var + channel, (1 - momentum) * old_var + momentum * (square / (size - 1)), mask=is_channel)


@triton.jit
def _forward_apply(
    out: tl.tensor, signs: tl.tensor, work: tl.tensor, source: tl.tensor, residual: tl.tensor, shape: tl.tuple,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, VECTOR: tl.constexpr, SLABS: tl.constexpr, INDEX: tl.constexpr,
    PDL: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    tile, _, column = _locate(shape, WIDTH)
    x = _load_tile(source, tile, column, shape, HEIGHT, SLABS, INDEX, "evict_first")
    if residual is not None:
        added = _load_tile(residual, tile, column, shape, HEIGHT, SLABS, INDEX, "evict_first")
    THREADS: tl.constexpr = HEIGHT * WIDTH // VECTOR
    width = extent(shape[2])
    table, words = work + column % width, tl.zeros((THREADS,), tl.int32)
    wait_for_primary(PDL)
    mean, scale, bias = tl.load(table + MEAN * width), tl.load(table + SCALE * width), tl.load(table + BIAS * width)
    for i in tl.static_range(SLABS):
        y = _normalised(x[i].to(tl.float32) - mean, scale, bias)
        if residual is not None:
            y += added[i].to(tl.float32)
        if ACTIVATION == RELU:
            # The comparison is this way round so that NaN passes.
            words |= tl.sum(tl.where(tl.reshape(y, (THREADS, VECTOR)) <= 0, 0, _sign_bits(i, VECTOR)), 1)
            y = tl.where(y <= 0, 0.0, y)
        elif ACTIVATION == SILU:
            y = silu(y)[0]
        at, inside = _slab(tile * SLABS + i, column, shape, HEIGHT, INDEX)
        tl.store(out + at, y, mask=inside)
    if signs is not None:
        tl.store(_sign_words(signs, tile, shape, WIDTH, THREADS), words)


@triton.jit(do_not_specialize=["tiles"])
def _backward_sums(
    work: tl.tensor, for_residual: tl.tensor, grad: tl.tensor, source: tl.tensor, residual: tl.tensor, signs: tl.tensor,
    saved_mean: tl.tensor, saved_invstd: tl.tensor, weight: tl.tensor, bias: tl.tensor, tiles: tl.tensor,
    shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, VECTOR: tl.constexpr, SLABS: tl.constexpr,
    INDEX: tl.constexpr, PDL: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradient from before the activation, and its product with the centred input."""
    launch_dependents(PDL)
    split, splits, column = _locate(shape, WIDTH)
    channel, in_row = column % extent(shape[2]), column < extent(shape[0])
    mean, beta = of_channel(saved_mean, channel, in_row, 0.0), of_channel(bias, channel, in_row, 0.0)
    scale = of_channel(saved_invstd, channel, in_row, 0.0) * of_channel(weight, channel, in_row, 1.0)
    totals, products = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(split, tiles, splits):
        tile = tiles - 1 - step
        grads = _load_tile(
            grad, tile, column, shape, HEIGHT, SLABS, INDEX, "" if for_residual is None else "evict_first"
        )
        x = _load_tile(source, tile, column, shape, HEIGHT, SLABS, INDEX, "")
        if signs is not None:
            words = tl.load(_sign_words(signs, tile, shape, WIDTH, HEIGHT * WIDTH // VECTOR))
        if residual is not None:
            added = _load_tile(residual, tile, column, shape, HEIGHT, SLABS, INDEX, "evict_first")
        for i in tl.static_range(SLABS):
            g, centred = grads[i].to(tl.float32), x[i].to(tl.float32) - mean
            if signs is not None:
                g = tl.where(tl.reshape(words[:, None] & _sign_bits(i, VECTOR), (HEIGHT, WIDTH)) != 0, g, 0.0)
            elif ACTIVATION != IDENTITY:
                argument = _normalised(centred, scale, beta)
                g = _through_activation(
                    g, argument if residual is None else argument + added[i].to(tl.float32), ACTIVATION
                )
            totals += g
            products += g * centred
            if for_residual is not None:
                at, inside = _slab(tile * SLABS + i, column, shape, HEIGHT, INDEX)
                tl.store(for_residual + at, g, mask=inside)
    own = _partial_sums(work, split, column, extent(shape[0]), shape[2])
    tl.store(own, column_sums(totals), mask=in_row)
    tl.store(own + splits * extent(shape[0]), column_sums(products), mask=in_row)


@triton.jit(do_not_specialize=["parts"])
def _backward_totals(
    work: tl.tensor, for_weight: tl.tensor, for_bias: tl.tensor, saved_mean: tl.tensor, saved_invstd: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, size: tl.tensor, parts: tl.tensor, channels: tl.tuple, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    width, channel = extent(channels), (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    is_channel = channel < width
    mean, invstd = of_channel(saved_mean, channel, is_channel, 0.0), of_channel(saved_invstd, channel, is_channel, 0.0)
    gamma, beta = of_channel(weight, channel, is_channel, 1.0), of_channel(bias, channel, is_channel, 0.0)
    totals, products = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    wait_for_primary(PDL)
    for first in range(0, parts, HEIGHT):
        part = (first + tl.arange(0, HEIGHT))[:, None]
        own, inside = _partial_sums(work, part, channel, width, channels), (part < parts) & is_channel
        totals += tl.load(own, mask=inside, other=0.0)
        products += tl.load(own + parts * width, mask=inside, other=0.0)
    total, product = tl.sum(totals, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True) * invstd
    tl.store(work + MEAN * width + channel, mean, mask=is_channel)
    tl.store(work + SCALE * width + channel, invstd * gamma, mask=is_channel)
    tl.store(work + BIAS * width + channel, beta, mask=is_channel)
    tl.store(work + LEVEL * width + channel, total / size, mask=is_channel)
    tl.store(work + SLOPE * width + channel, product / size * invstd, mask=is_channel)
    if for_weight is not None:
        tl.store(for_weight + channel, product, mask=is_channel)
    if for_bias is not None:
        tl.store(for_bias + channel, total, mask=is_channel)


@triton.jit
def _backward_apply(
    out: tl.tensor, work: tl.tensor, grad: tl.tensor, source: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, VECTOR: tl.constexpr, SLABS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_WRITTEN: tl.constexpr,
) -> None:  # fmt: skip
    """`IS_WRITTEN` says that the first launch writes `grad`, which must then be waited for."""
    tile, _, column = _locate(shape, WIDTH)
    x = _load_tile(source, tile, column, shape, HEIGHT, SLABS, INDEX, "evict_first")
    wait_for_primary(PDL and IS_WRITTEN)
    grads = _load_tile(grad, tile, column, shape, HEIGHT, SLABS, INDEX, "evict_first")
    width = extent(shape[2])
    table = work + column % width
    wait_for_primary(PDL and not IS_WRITTEN)
    mean, scale, bias = tl.load(table + MEAN * width), tl.load(table + SCALE * width), tl.load(table + BIAS * width)
    level, slope = tl.load(table + LEVEL * width), tl.load(table + SLOPE * width)
    for i in tl.static_range(SLABS):
        centred = x[i].to(tl.float32) - mean
        g = _through_activation(grads[i].to(tl.float32), _normalised(centred, scale, bias), ACTIVATION)
        at, inside = _slab(tile * SLABS + i, column, shape, HEIGHT, INDEX)
        tl.store(out + at, (g - level - centred * slope) * scale, mask=inside)


class _Plan(NamedTuple):
    """A plan is the three launches of one pass, with the sizes of their float32 workspace and of ReLU's signs."""

    sums: Launch
    totals: Launch
    apply: Launch
    work: int
    signs: int


def _folded_rows(source: Tensor) -> int:
    """Returns how many of the matrix's rows to take as one, to fill whole strips. It leaves at least a slab of them."""
    channels, strip = source.shape[1], LANES * VECTOR_BYTES // source.element_size()
    rows = source.numel() // channels
    folded = math.gcd(math.lcm(channels, strip) // channels, rows)
    while folded > 1 and rows < folded * 32 * WARPS // LANES:
        folded //= 2
    return folded


@per_layout
def _plan(source: Tensor, is_backward: bool, activation: int, is_written: bool) -> _Plan:
    channels, pdl = source.shape[1], supports_pdl(source.device)
    width = _folded_rows(source) * channels
    vector = vector_width(source.element_size(), [width])
    pitch, rows = width // vector, source.numel() // width
    lanes = min(LANES, power_of_two(pitch))
    height, strips = 32 * WARPS // lanes, ceil_div(pitch, lanes)
    slabs = SLABS if is_backward else STATISTICS_SLABS
    if is_written and activation == SILU.value:
        # These sums hold a tile of the residual too, and three whole tiles would not fit in the registers.
        slabs //= 2
    tiles, applied = ceil_div(rows, slabs * height), ceil_div(rows, SLABS * height)
    most = max(PERSISTENT_BLOCKS_PER_SM * multiprocessors(source.device) // strips, 1)
    splits = ceil_div(tiles, ceil_div(tiles, most))
    work = TABLE_ROWS.value * channels + 3 * splits * width
    if work >= 2**31:
        raise NotImplementedError(f"{channels:,} channels are too many")
    # The lanes of the last tile reach past the image's end.
    index = tl.int32 if (rows + max(slabs, SLABS) * height) * (width + lanes * vector) < 2**31 else tl.int64
    shape, parts = (hinted(width, vector), hinted(rows), hinted(channels, vector)), splits * width // channels

    def tiled(slabs: int) -> tuple[Any, ...]:
        return shape, height, lanes * vector, vector, slabs, index, pdl

    down = min(power_of_two(parts), TOTALS_TILE // TOTALS_WIDTH)
    across = min(max(TOTALS_TILE // 4 // down, TOTALS_WIDTH), 32, power_of_two(channels))
    totals = Launch(
        _backward_totals if is_backward else _forward_totals, ceil_div(channels, across), parts, shape[2], down, across,
        pdl, warps=min(max(down * across // 256, 1), 16), pdl=pdl,
    )  # fmt: skip
    # Each persistent block has a fixed share of the work, so all of them should fit on the device at once.
    persistent: dict[str, Any] = {
        "warps": WARPS,
        "registers": min(2048 // WARPS // PERSISTENT_BLOCKS_PER_SM // 8 * 8, 248),
    }
    if is_backward:
        sums = Launch(_backward_sums, strips * splits, tiles, *tiled(slabs), activation, **persistent)
        flags = (IDENTITY.value if is_written else activation, is_written)
        apply = Launch(_backward_apply, strips * applied, *tiled(SLABS), *flags, warps=WARPS, pdl=pdl)
    else:
        sums = Launch(_forward_sums, strips * splits, tiles, *tiled(slabs), **persistent)
        apply = Launch(_forward_apply, strips * applied, *tiled(SLABS), activation, warps=WARPS, pdl=pdl)
    return _Plan(sums, totals, apply, work, strips * applied * 32 * WARPS)


def is_dense_channels_last(image: Tensor) -> bool:
    rank = image.dim()
    return (
        image.is_contiguous(memory_format=CHANNELS_LAST[rank])
        if rank in CHANNELS_LAST
        else rank == 2 and image.is_contiguous()
    )


def normalise(
    out: Tensor, source: Tensor, vectors: tuple[Tensor | None, ...], momentum: float, eps: float,
    activation: int = IDENTITY.value, residual: Tensor | None = None, *, keeps_signs: bool = False,
) -> Tensor | None:  # fmt: skip
    """Runs the forward pass, and returns ReLU's signs if it keeps them. Every image must be dense and channels-last.

    `vectors` are the weight, the bias, the two running statistics, and the mean and the inverse standard deviation to
    save. Each is contiguous or None.
    """
    plan = _plan(source, False, activation, False)
    work = source.new_empty(plan.work, dtype=torch.float32)
    signs = source.new_empty(plan.signs, dtype=torch.int32) if keeps_signs else None
    plan.sums(work, source)
    plan.totals(work, *vectors, momentum, eps)
    plan.apply(out, signs, work, source, residual)
    return signs


def differentiate(
    out: Tensor | None, for_weight: Tensor | None, for_bias: Tensor | None, grad: Tensor, source: Tensor,
    vectors: tuple[Tensor | None, ...], activation: int = IDENTITY.value, residual: Tensor | None = None,
    signs: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Runs the backward pass, into those of the first three tensors that are given. It returns the residual's gradient.

    `vectors` are the saved mean and inverse standard deviation, the weight and the bias. Where an activation follows a
    residual, it needs either that or the signs.
    """
    for_residual = None if residual is None and signs is None else torch.empty_like(source)
    plan = _plan(source, True, activation, for_residual is not None)
    work = source.new_empty(plan.work, dtype=torch.float32)
    plan.sums(work, for_residual, grad, source, residual, signs, *vectors)
    plan.totals(work, for_weight, for_bias, *vectors, source.numel() / source.shape[1])
    grad = grad if for_residual is None else for_residual
    if out is not None:
        plan.apply(out, work, grad, source)
    return grad
