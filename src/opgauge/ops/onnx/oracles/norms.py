"""Oracles of normalisations."""

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.oracles.activations import add_bias
from opgauge.ops.operator import Function

# From this opset on, an attribute says whether batch norm is training. Before it, the number of outputs did.
TRAINING_MODE_OPSET = 14
# From this opset on, group norm has a scale and a bias for each channel. Before it, they were for each group.
PER_CHANNEL_OPSET = 21


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.view(x.shape[-1])


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    opset: int,
    outputs: int,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Tensor]:
    def by_channel(values: Tensor) -> Tensor:
        return values.view(x.shape[1], *[1] * (x.dim() - 2)) if spatial else values.view(x.shape[1:])

    running: list[Tensor] = []
    if training_mode if opset >= TRAINING_MODE_OPSET else outputs > 1 or not is_test:
        current = torch.var_mean(x, [0, *range(2, x.dim())] if spatial else [0], correction=0)[::-1]
        running = [new.lerp(old, momentum) for old, new in zip((mean, variance), current, strict=True)]
        mean, variance = current
    normalised = (x - by_channel(mean)) * by_channel(variance + epsilon).rsqrt()
    return [normalised * by_channel(scale) + by_channel(bias), *running]


def _simplified_layer_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> list[Tensor]:
    inverse = (x.square().mean(list(range(axis % x.dim(), x.dim())), keepdim=True) + epsilon).rsqrt()
    return [x * inverse * scale.expand(x.shape), inverse]


def _residual(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return add_bias(x + skip.expand(x.shape), bias)


def _skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float
) -> list[Tensor | None]:
    total = _residual(x, skip, bias)
    return [functional.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), None, None, total]


def _skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> list[Tensor | None]:
    total = _residual(x, skip, bias)
    return [rms_norm(total, gamma, epsilon), None, None, total]


def _embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch, length = ids.shape
    total = words[ids] + positions[torch.arange(length, device=ids.device) if position_ids is None else position_ids]
    if segments is not None and segment_ids is not None:
        total = total + segments[segment_ids]
    tokens = ids.new_zeros(batch) if mask is None else mask.view(batch, length).ne(0).cumprod(1).sum(1).to(ids.dtype)
    return [functional.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), tokens, total]


def _group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, *, groups: int, epsilon: float, activation: int, channels_last: int
) -> Tensor:
    channels = -1 if channels_last else 1
    y = functional.group_norm(x.movedim(channels, 1).contiguous(), groups, gamma, beta, epsilon).movedim(1, channels)
    return (functional.silu(y) if activation else y).contiguous()


def _group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, opset: int, stash_type: int = 1
) -> Tensor:
    if opset < PER_CHANNEL_OPSET:
        scale, bias = (each.view(num_groups).repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


ORACLES: dict[str, Function] = {
    "GroupNormalization": _group_normalization,
    "BatchNormalization": _batch_norm,
    "com.microsoft.SimplifiedLayerNormalization": _simplified_layer_norm,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified_layer_norm,
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.GroupNorm": _group_norm,
}
