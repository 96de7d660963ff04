"""These are the Triton kernels for batch norm and its backward pass, which four operators share.

Each needs two sums over every channel. The forward pass sums the input and its squared deviations. The backward pass
sums the gradient, and its product with the centred input. A block keeps its tile in registers while those sums are
completed, and then writes its part of the output.

So each input image is read once and one image is written. The inputs are read twice where `channels.py`, which does the
tiling, needs three launches. In training, a dense channels-last image that is too large for one launch goes to the
kernels in `channels_last.py` instead.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.dtypes import dense, require_float32_sums, statistics_dtype
from .._common.launch import per_layout
from .._common.memory_format import empty_image
from .channels import (
    COOPERATIVE,
    NARROW_COLUMNS,
    PARTIAL_SUMS,
    UNSPECIALIZED,
    ChannelsPlan,
    Tiling,
    channel_sums,
    elements,
    load_tiles,
    offsets,
    plan_channels,
    prefetch_slots,
    publish_missing_sums,
    tile_sum,
)
from .channels_last import differentiate, is_dense_channels_last, normalise, of_channel

TRAINING = Tiling(single_block=16384, tile=4096, per_thread=32)
INFERENCE = Tiling(single_block=2048, tile=2048, per_thread=16)
BACKWARD = Tiling(single_block=16384, tile=4096, per_thread=32)


@triton.jit
def _widened_again(values: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """Converts a tile to float32 a second time, so that only the narrow copy stays in registers in between.

    It multiplies by a one that the compiler cannot foresee. Otherwise the compiler would keep the first float32 copy,
    in twice the registers.
    """
    return (values * tl.minimum(positive, 1).to(values.dtype)).to(tl.float32)


@triton.jit
def _statistics(loaded: tl.tuple, sizes: tl.tuple, _: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's sum, and the sum of its squared deviations from its own mean."""
    x, inside, split = loaded[0][0], loaded[1][1], loaded[1][4]
    total = tile_sum(x.to(tl.float32), CONFIG)
    own_mean = total / elements(tl.minimum(sizes[1], sizes[2] - split * sizes[1]), CONFIG)
    gaps = tl.where(inside, _widened_again(x, sizes[0]) - own_mean, 0.0)
    return total, tile_sum(gaps * gaps, CONFIG)


@triton.jit
def _gradient_sums(loaded: tl.tuple, _: tl.tuple, mean: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the sum of a tile of the gradient, and that of its product with the centred input."""
    g, x = loaded[0][0].to(tl.float32), loaded[0][1].to(tl.float32)
    return tile_sum(g, CONFIG), tile_sum(g * (x - mean), CONFIG)


@triton.jit
def _forward_tile(
    block: tl.tensor, arguments: tl.tuple, sizes: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr,
    INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether it is done. It is not if it gave up waiting for the channel's other blocks."""
    out, source, weight, bias, running_mean, running_var, means, invstds, momentum, eps, workspace, epoch = arguments
    loaded = load_tiles(block, (source,), strides, sizes, CONFIG, INDEX)
    place, inside, channel, is_channel, split = loaded[1]
    scale, beta = of_channel(weight, channel, is_channel, 1.0), of_channel(bias, channel, is_channel, 0.0)
    old_mean = of_channel(running_mean, channel, is_channel, 0.0)
    old_var = of_channel(running_var, channel, is_channel, 1.0)
    x, size, is_done = loaded[0][0], elements(sizes[2], CONFIG), tl.full((), True, tl.int1)
    if TRAINING:
        total, squares, is_done = channel_sums(
            _statistics(loaded, sizes, None, CONFIG), workspace, epoch, channel, is_channel, split, sizes, True, CONFIG,
            True,
        )  # fmt: skip
        mean, variance, x = total / size, squares / size, _widened_again(x, sizes[1])
    else:
        mean, variance, x = old_mean, old_var, x.to(tl.float32)
    if CONFIG[4] != PARTIAL_SUMS and is_done:
        invstd = 1 / tl.sqrt_rn(variance + eps)
        tl.store(out + offsets(place, strides[0], CONFIG), (x - mean) * (invstd * scale) + beta, mask=inside)
        is_writer = tl.where(split == 0, is_channel, False)
        if means is not None:
            tl.store(means + channel, mean, mask=is_writer)
            tl.store(invstds + channel, invstd, mask=is_writer)
        if TRAINING and running_mean is not None:
            tl.store(running_mean + channel, (1 - momentum) * old_mean + momentum * mean, mask=is_writer)
            tl.store(
                running_var + channel, (1 - momentum) * old_var + momentum * (squares / (size - 1)), mask=is_writer
            )
    return is_done


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _forward(
    out: tl.tensor, source: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, means: tl.tensor, invstds: tl.tensor, momentum: tl.tensor, eps: tl.tensor,
    workspace: tl.tensor, epoch: tl.tensor, splits: tl.tensor, share: tl.tensor, count: tl.tensor, inner: tl.tensor,
    magic: tl.int64, shift: tl.tensor, channels: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr,
    INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    arguments = (out, source, weight, bias, running_mean, running_var, means, invstds, momentum, eps, workspace, epoch)
    sizes = (splits, share, count, inner, magic, shift, channels)
    prefetch_slots(workspace, CONFIG)
    is_done = _forward_tile(tl.program_id(0), arguments, sizes, strides, CONFIG, INDEX, TRAINING)
    if CONFIG[4] == COOPERATIVE and not is_done:
        block = publish_missing_sums((source,), strides, sizes, None, workspace, epoch, _statistics, CONFIG, INDEX)
        _forward_tile(block, arguments, sizes, strides, CONFIG, INDEX, TRAINING)


@triton.jit
def _backward_tile(
    block: tl.tensor, arguments: tl.tuple, sizes: tl.tuple, strides: tl.tuple, CONFIG: tl.constexpr,
    INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether it is done. It is not if it gave up waiting for the channel's other blocks."""
    out, grad, source, weight, means, spreads, for_weight, for_bias, eps, workspace, epoch = arguments
    loaded = load_tiles(block, (grad, source), strides, sizes, CONFIG, INDEX)
    g, x = loaded[0]
    place, inside, channel, is_channel, split = loaded[1]
    mean, spread = of_channel(means, channel, is_channel, 0.0), of_channel(spreads, channel, is_channel, 1.0)
    invstd = spread if TRAINING else 1 / tl.sqrt_rn(spread + eps)
    scale, is_last = invstd * of_channel(weight, channel, is_channel, 1.0), split == sizes[0] - 1
    sums = _gradient_sums(loaded, sizes, mean, CONFIG)
    if not TRAINING and CONFIG[4] <= PARTIAL_SUMS:
        tl.store(out + offsets(place, strides[0], CONFIG), g.to(tl.float32) * scale, mask=inside)
    total, product, is_done = channel_sums(
        sums, workspace, epoch, channel, is_channel, split, sizes, True if TRAINING else is_last, CONFIG, False
    )
    if CONFIG[4] != PARTIAL_SUMS and is_done:
        is_writer = tl.where(is_last, is_channel, False)
        if for_weight is not None:
            tl.store(for_weight + channel, product * invstd, mask=is_writer)
        if for_bias is not None:
            tl.store(for_bias + channel, total, mask=is_writer)
        if TRAINING:
            size = elements(sizes[2], CONFIG)
            slope = product / size * invstd * invstd
            result = _widened_again(g, sizes[0]) - total / size - (_widened_again(x, sizes[0]) - mean) * slope
            tl.store(out + offsets(place, strides[0], CONFIG), result * scale, mask=inside)
    return is_done


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _backward(
    out: tl.tensor, grad: tl.tensor, source: tl.tensor, weight: tl.tensor, means: tl.tensor, spreads: tl.tensor,
    for_weight: tl.tensor, for_bias: tl.tensor, eps: tl.tensor, workspace: tl.tensor, epoch: tl.tensor,
    splits: tl.tensor, share: tl.tensor, count: tl.tensor, inner: tl.tensor, magic: tl.int64, shift: tl.tensor,
    channels: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr, INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    """`spreads` holds the inverse standard deviations in training, and otherwise the variances."""
    arguments = (out, grad, source, weight, means, spreads, for_weight, for_bias, eps, workspace, epoch)
    sizes, images = (splits, share, count, inner, magic, shift, channels), (grad, source)
    prefetch_slots(workspace, CONFIG)
    is_done = _backward_tile(tl.program_id(0), arguments, sizes, strides, CONFIG, INDEX, TRAINING)
    if CONFIG[4] == COOPERATIVE and not is_done:
        mean = tl.load(means + tl.program_id(0) // splits).to(tl.float32)
        block = publish_missing_sums(images, strides, sizes, mean, workspace, epoch, _gradient_sums, CONFIG, INDEX)
        _backward_tile(block, arguments, sizes, strides, CONFIG, INDEX, TRAINING)


def check_shapes(images: Sequence[Tensor], vectors: Sequence[Tensor | None]) -> None:
    require_float32_sums(*images, *vectors)
    shape = images[0].shape
    if len(shape) < 2 or any(image.shape != shape for image in images):
        raise NotImplementedError("needs images of one shape, with channels")
    if any(vector is not None and vector.shape != shape[1:2] for vector in vectors):
        raise NotImplementedError("needs one value for each channel in every vector")


def write_back(given: Sequence[Tensor | None], updated: Sequence[Tensor | None]) -> None:
    """Passes an update on to each running statistic of which a kernel got a contiguous copy."""
    for own, copy in zip(given, updated, strict=True):
        if own is not None and copy is not None and copy is not own:
            own.copy_(copy)


def _is_tall_matrix(image: Tensor, tiling: Tiling) -> bool:
    """Whether an image is dense and channels-last, with columns too long for one block."""
    channels = image.shape[1]
    is_tall = image.numel() * NARROW_COLUMNS * image.element_size() > 2 * tiling.single_block * channels
    return channels > 1 and is_tall and is_dense_channels_last(image)


@per_layout
def _plan_forward(out: Tensor, source: Tensor, training: bool) -> ChannelsPlan:
    return plan_channels(
        _forward, out, [source], TRAINING if training else INFERENCE, training, sums=training, centred=True
    )


@per_layout
def _plan_backward(out: Tensor, grad: Tensor, source: Tensor, training: bool) -> ChannelsPlan:
    return plan_channels(_backward, out, [grad, source], BACKWARD, training)


def batch_norm(
    source: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, training: bool, momentum: float, eps: float, *, saves: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the output, the mean and the inverse standard deviation. The last two are empty unless it `saves`."""
    check_shapes([source], [weight, bias, running_mean, running_var])
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise NotImplementedError("a running statistic is missing")
    if source.numel() == 0:
        raise NotImplementedError("an empty batch has no statistics")
    out, dtype = empty_image(source), statistics_dtype(source, weight, bias, running_mean)
    mean = source.new_empty(source.shape[1] if saves else 0, dtype=dtype)
    invstd = torch.empty_like(mean)
    running = dense(running_mean), dense(running_var)
    vectors = (dense(weight), dense(bias), *running, *((mean, invstd) if saves else (None, None)))
    if training and _is_tall_matrix(source, TRAINING):
        normalise(out, source, vectors, float(momentum), float(eps))
    else:
        _plan_forward(out, source, training)(out, [source], *vectors, float(momentum), float(eps))
    if training:
        write_back((running_mean, running_var), running)
    return out, mean, invstd


def batch_norm_backward(
    grad: Tensor, source: Tensor, weight: Tensor | None, mean: Tensor | None, spread: Tensor | None, training: bool,
    eps: float, wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Returns the wanted gradients. `spread` is the inverse standard deviation in training, or else the variance."""
    check_shapes([grad, source], [weight, mean, spread])
    if mean is None or spread is None:
        raise NotImplementedError("a statistic is missing")
    out, dtype = empty_image(source), (source if weight is None else weight).dtype
    for_weight = source.new_empty(source.shape[1], dtype=dtype) if wanted[1] else None
    for_bias = source.new_empty(source.shape[1], dtype=dtype) if wanted[2] else None
    if training and _is_tall_matrix(source, BACKWARD) and is_dense_channels_last(grad):
        statistics = (dense(mean), dense(spread), dense(weight), None)
        differentiate(out if wanted[0] else None, for_weight, for_bias, grad, source, statistics)
    elif out.numel():
        vectors = (dense(weight), dense(mean), dense(spread), for_weight, for_bias)
        _plan_backward(out, grad, source, training)(out, [grad, source], *vectors, float(eps))
    else:
        for_weight, for_bias = (None if each is None else each.zero_() for each in (for_weight, for_bias))
    return out if wanted[0] else None, for_weight, for_bias
