"""These are the Triton kernels for batch norm and its backward pass, which four operators share.

Each needs two sums over every channel. The forward pass sums the input and its squared deviations. The backward pass
sums the gradient, and its product with the centred input. A block keeps its tile in registers while those sums are
completed, and then writes its part of the output.

So each input image is read once and one image is written. The inputs are read twice where `channels.py`, which does the
tiling, needs three launches.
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
    PARTIAL_SUMS,
    UNSPECIALIZED,
    ChannelsPlan,
    Tiling,
    channel_sums,
    elements,
    locate,
    offsets,
    plan_channels,
    prefetch_slots,
    tile_sum,
)

TRAINING = Tiling(single_block=16384, tile=4096, per_thread=32)
INFERENCE = Tiling(single_block=2048, tile=2048, per_thread=16)
BACKWARD = Tiling(single_block=16384, tile=4096, per_thread=32)


@triton.jit
def _of_channel(values: tl.tensor, channel: tl.tensor, is_channel: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Loads a per-channel parameter as float32, or gives `ABSENT` if there is none."""
    return ABSENT if values is None else tl.load(values + channel, mask=is_channel, other=ABSENT).to(tl.float32)


@triton.jit
def _widened_again(values: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """Converts a tile to float32 a second time, so that only the narrow copy stays in registers in between.

    It multiplies by a one that the compiler cannot foresee. Otherwise the compiler would keep the first float32 copy,
    in twice the registers.
    """
    return (values * tl.minimum(positive, 1).to(values.dtype)).to(tl.float32)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _forward(
    out: tl.tensor, source: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, means: tl.tensor, invstds: tl.tensor, momentum: tl.tensor, eps: tl.tensor,
    workspace: tl.tensor, epoch: tl.tensor, splits: tl.tensor, share: tl.tensor, count: tl.tensor, inner: tl.tensor,
    magic: tl.int64, shift: tl.tensor, channels: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr,
    INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    place, inside, channel, is_channel, split = locate(
        splits, share, count, inner, magic, shift, channels, CONFIG, INDEX
    )
    prefetch_slots(workspace, CONFIG)
    x = tl.load(source + offsets(place, strides[1], CONFIG), mask=inside, other=0.0)
    scale, beta = _of_channel(weight, channel, is_channel, 1.0), _of_channel(bias, channel, is_channel, 0.0)
    old_mean = _of_channel(running_mean, channel, is_channel, 0.0)
    old_var = _of_channel(running_var, channel, is_channel, 1.0)
    size = elements(count, CONFIG)
    if TRAINING:
        total = tile_sum(x.to(tl.float32), CONFIG)
        own_mean = total / elements(tl.minimum(share, count - split * share), CONFIG)
        gaps = tl.where(inside, _widened_again(x, splits) - own_mean, 0.0)
        total, squares = channel_sums(
            total, tile_sum(gaps * gaps, CONFIG), workspace, epoch, channel, is_channel, split, splits, share, count,
            True, CONFIG, True,
        )  # fmt: skip
        mean, variance, x = total / size, squares / size, _widened_again(x, share)
    else:
        mean, variance, x = old_mean, old_var, x.to(tl.float32)
    if CONFIG[4] != PARTIAL_SUMS:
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


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _backward(
    out: tl.tensor, grad: tl.tensor, source: tl.tensor, weight: tl.tensor, means: tl.tensor, spreads: tl.tensor,
    for_weight: tl.tensor, for_bias: tl.tensor, eps: tl.tensor, workspace: tl.tensor, epoch: tl.tensor,
    splits: tl.tensor, share: tl.tensor, count: tl.tensor, inner: tl.tensor, magic: tl.int64, shift: tl.tensor,
    channels: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr, INDEX: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    """`spreads` holds the inverse standard deviations in training, and otherwise the variances."""
    place, inside, channel, is_channel, split = locate(
        splits, share, count, inner, magic, shift, channels, CONFIG, INDEX
    )
    prefetch_slots(workspace, CONFIG)
    g = tl.load(grad + offsets(place, strides[1], CONFIG), mask=inside, other=0.0)
    x = tl.load(source + offsets(place, strides[2], CONFIG), mask=inside, other=0.0)
    mean, spread = _of_channel(means, channel, is_channel, 0.0), _of_channel(spreads, channel, is_channel, 1.0)
    invstd = spread if TRAINING else 1 / tl.sqrt_rn(spread + eps)
    scale, is_last, wide = invstd * _of_channel(weight, channel, is_channel, 1.0), split == splits - 1, g.to(tl.float32)
    if not TRAINING and CONFIG[4] <= PARTIAL_SUMS:
        tl.store(out + offsets(place, strides[0], CONFIG), wide * scale, mask=inside)
    total, product = channel_sums(
        tile_sum(wide, CONFIG), tile_sum(wide * (x.to(tl.float32) - mean), CONFIG), workspace, epoch, channel,
        is_channel, split, splits, share, count, True if TRAINING else is_last, CONFIG, False,
    )  # fmt: skip
    if CONFIG[4] != PARTIAL_SUMS:
        if TRAINING:
            size = elements(count, CONFIG)
            slope = product / size * invstd * invstd
            result = _widened_again(g, splits) - total / size - (_widened_again(x, splits) - mean) * slope
            tl.store(out + offsets(place, strides[0], CONFIG), result * scale, mask=inside)
        is_writer = tl.where(is_last, is_channel, False)
        if for_weight is not None:
            tl.store(for_weight + channel, product * invstd, mask=is_writer)
        if for_bias is not None:
            tl.store(for_bias + channel, total, mask=is_writer)


def _check(images: Sequence[Tensor], vectors: Sequence[Tensor | None]) -> None:
    require_float32_sums(*images, *vectors)
    shape = images[0].shape
    if len(shape) < 2 or any(image.shape != shape for image in images):
        raise NotImplementedError("needs images of one shape, with channels")
    if any(vector is not None and vector.shape != shape[1:2] for vector in vectors):
        raise NotImplementedError("needs one value for each channel in every vector")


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
    _check([source], [weight, bias, running_mean, running_var])
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise NotImplementedError("a running statistic is missing")
    if source.numel() == 0:
        raise NotImplementedError("an empty batch has no statistics")
    out, running = empty_image(source), (dense(running_mean), dense(running_var))
    dtype = statistics_dtype(source, weight, bias, running_mean)
    mean = source.new_empty(source.shape[1] if saves else 0, dtype=dtype)
    invstd = torch.empty_like(mean)
    saved = (mean, invstd) if saves else (None, None)
    _plan_forward(out, source, training)(
        out, [source], dense(weight), dense(bias), *running, *saved, float(momentum), float(eps)
    )
    for given, updated in zip((running_mean, running_var), running, strict=True):
        if training and given is not None and updated is not None and updated is not given:
            given.copy_(updated)
    return out, mean, invstd


def batch_norm_backward(
    grad: Tensor, source: Tensor, weight: Tensor | None, mean: Tensor | None, spread: Tensor | None, training: bool,
    eps: float, wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Returns the wanted gradients. `spread` is the inverse standard deviation in training, or else the variance."""
    _check([grad, source], [weight, mean, spread])
    if mean is None or spread is None:
        raise NotImplementedError("a statistic is missing")
    out, dtype = empty_image(source), (source if weight is None else weight).dtype
    for_weight = source.new_empty(source.shape[1], dtype=dtype) if wanted[1] else None
    for_bias = source.new_empty(source.shape[1], dtype=dtype) if wanted[2] else None
    if out.numel():
        vectors = (dense(weight), dense(mean), dense(spread), for_weight, for_bias)
        _plan_backward(out, grad, source, training)(out, [grad, source], *vectors, float(eps))
    else:
        for_weight, for_bias = (None if each is None else each.zero_() for each in (for_weight, for_bias))
    return out if wanted[0] else None, for_weight, for_bias
