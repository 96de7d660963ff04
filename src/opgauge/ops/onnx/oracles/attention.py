"""Oracles of the contrib operators for attention, and for rotary position embeddings.

Inside them, queries, keys and values have the shape (batch, heads, tokens, head size).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opgauge.ops.onnx.oracles.activations import add_bias
from opgauge.ops.onnx.oracles.norms import rms_norm
from opgauge.ops.onnx.oracles.quantised import centred
from opgauge.ops.operator import Function

# What is added to the score of a padded key, unless the node says otherwise.
MASK_FILTER_VALUE = -10000.0


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, x.shape[2] // heads)).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def _count(like: Tensor, end: int) -> Tensor:
    return torch.arange(end, device=like.device)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: int) -> Tensor:
    """Rotates as many pairs of each head as the caches have columns. `positions` is (batch, tokens)."""
    pairs, cos, sin = cos.shape[-1], cos[positions][:, None], sin[positions][:, None]
    axis = -1 if interleaved else -2
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)


def _rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise NotImplementedError("it does not cover `scale`, which ONNX Runtime does not define")
    heads = x if x.dim() == 4 else _split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    is_offset = position_ids.dim() < 2
    positions = position_ids.view(1, 1) + _count(x, heads.shape[2]) if is_offset else position_ids
    y = _rotated(heads, cos.narrow(1, 0, pairs), sin.narrow(1, 0, pairs), positions, interleaved).view(heads.shape)
    return y if x.dim() == 4 else _merge_heads(y)


def _padding(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Says which keys are padding. A vector gives each sequence's end, and after those perhaps its start."""
    if mask.dim() in (2, 3):
        return mask.view(batch, 1, mask.shape[1] if mask.dim() == 3 else 1, keys) == 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError(f"it does not cover a mask of the shape {list(mask.shape)}")
    ends, *starts = mask.view(-1, batch, 1, 1, 1).unbind()
    return (_count(mask, keys) >= ends) | (_count(mask, keys) < (starts[0] if starts else 0))


def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
) -> list[Tensor]:
    if key is None:
        query, key, value = (each.flatten(2) for each in query.unbind(3))
    elif value is None:
        key, value = (each.flatten(2) for each in key.unbind(3))
    assert value is not None
    width = query.shape[2]
    biases = [None] * 3 if bias is None else bias.tensor_split([width, 2 * width])
    # Keys and values that come split into heads have been projected earlier, bias and all.
    q, k, v = (
        each if each.dim() == 4 else _split_heads(add_bias(each, added), num_heads)
        for each, added in zip((query, key, value), biases, strict=True)
    )
    past = 0
    if past_key is not None and past_value is not None:
        past, k, v = past_key.shape[2], torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if attention_bias is not None:
        scores += attention_bias
    if mask is not None:
        scores += _padding(mask, len(q), k.shape[2]) * mask_filter_value
    if unidirectional and past + q.shape[2] != k.shape[2]:
        raise NotImplementedError("`unidirectional` is defined only where there are as many new keys as queries")
    if unidirectional:
        scores.masked_fill_(_count(q, k.shape[2]) > past + _count(q, q.shape[2])[:, None], -math.inf)
    return [_merge_heads(scores.softmax(-1) @ v), k.contiguous(), v.contiguous()]


def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int,
    outputs: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
) -> list[Tensor]:
    query, key, value = add_bias(x @ weights, bias).split(qkv_hidden_sizes or [weights.shape[1] // 3] * 3, -1)
    past_key, past_value = (None, None) if past is None else past
    y, *present = _multi_head_attention(
        *(query, key, value, None, mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )
    return [y, torch.stack(present)] if outputs > 1 else [y]


def _quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int,
    outputs: int,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER_VALUE,
) -> list[Tensor]:
    return _attention(
        *(centred(x, x_zero) * x_scale, centred(weights, weight_zero) * weight_scale, bias, mask, past),
        num_heads=num_heads,
        unidirectional=unidirectional,
        outputs=outputs,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """Returns the cache with each sequence's new tokens after its old ones. It grows to `total` if it is shorter."""
    cache = new.new_zeros(*new.shape[:2], max(total, 0 if past is None else past.shape[2]), new.shape[3])
    for sequence, start in enumerate(starts.tolist()):
        if start < 0 or (start and past is None):
            raise ValueError("`seqlens_k` does not fit the cache")
        if past is not None:
            cache[sequence, :, :start] = past[sequence].narrow(1, 0, start)
        cache[sequence].narrow(1, start, new.shape[2]).copy_(new[sequence])
    return cache


def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor]:
    if k_scale is not None or v_scale is not None:
        raise NotImplementedError("it does not cover a quantised cache")
    if key is None or value is None:
        q, k, v = _split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = _split_heads(query, num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q, k = rms_norm(q, q_norm_weight, qk_norm_epsilon), rms_norm(k, k_norm_weight, qk_norm_epsilon)
    tokens, total, lengths = q.shape[2], int(total_sequence_length), seqlens_k.view(len(q)).long() + 1
    # A first prompt is padded on the right. Later tokens end where their sequence does.
    starts = torch.zeros_like(lengths) if tokens == total else lengths - tokens
    positions = starts[:, None] + _count(q, tokens)
    if do_rotary:
        assert cos is not None and sin is not None
        angles = positions if position_ids is None else position_ids
        angles = angles[:1, :1] + positions if position_ids is not None and tokens == total else angles
        q, k = (_rotated(each, cos, sin, angles, rotary_interleaved) for each in (q, k))
    present = [_appended(past_key, k, starts, total), _appended(past_value, v, starts, total)]
    k, v = (each[:, :, :total].repeat_interleave(num_heads // kv_num_heads, 1) for each in present)
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if attention_bias is not None:
        scores += attention_bias[..., :total]
    age = positions[:, None, :, None] - _count(q, total)
    hidden = (_count(q, total) >= lengths.view(-1, 1, 1, 1)) | (age < 0 if causal else False)
    scores.masked_fill_(hidden | (age >= local_window_size if local_window_size > 0 else False), -math.inf)
    if head_sink is not None or smooth_softmax == 1:
        sink = scores.new_zeros(()) if head_sink is None else head_sink.view(num_heads, 1, 1)
        scores = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1)
    return [_merge_heads(scores.softmax(-1)[..., :total] @ v), *present]


ORACLES: dict[str, Function] = {
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _attention,
    "com.microsoft.QAttention": _quantised_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
}
