"""Rules for the contrib operators, which are those that ONNX Runtime has added in the domain com.microsoft."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opgauge.ops.domains import Between, Derived, Domain, Index, Signed
from opgauge.ops.onnx.quantised_rules import BYTES, SCALES, quantised
from opgauge.ops.rule import LEAST_NORMALISED, Accuracy, Named, Rule

Domains = Mapping[str, Domain]


def _matmul_nbits(a: Named) -> Domains:
    is_packed = a.zero_points is None or not a.zero_points.dtype.is_float
    return {"B": BYTES, "scales": Signed(0.02), "zero_points": BYTES if is_packed else Between(0, 2**a.bits - 1)}


def _rotary_embedding(a: Named) -> Domains:
    # A single position is that of the first token.
    later = a.input.shape[-2] - 1 if len(a.position_ids.shape) < 2 else 0
    return {"position_ids": Index(max(a.cos_cache.shape[0] - later, 0)), **_ROTATIONS}


_ROTATIONS = dict.fromkeys(["cos_cache", "sin_cache"], Between(-1, 1))


def _embed_layer_norm(a: Named) -> Domains:
    tables = {"input_ids": a.word_embedding, "position_ids": a.position_embedding, "segment_ids": a.segment_embedding}
    return {"mask": Derived(), **{name: Index(table.shape[0]) for name, table in tables.items() if table}}


def _right_padded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Gives each sequence another length, in the mask's own form. A mask of random bits could hide every key."""
    lengths = keys - torch.arange(1, batch + 1, device=mask.device) * keys // (2 * batch + 1)
    if mask.dim() == 1:
        return torch.cat([lengths, lengths.new_zeros(len(mask) - batch)]).to(mask.dtype)
    kept = torch.arange(mask.shape[-1], device=mask.device) < lengths.view(-1, *[1] * (mask.dim() - 1))
    return kept.expand(mask.shape).to(mask.dtype)


def _attention_mask(a: Named) -> Mapping[str, Tensor]:
    keys = a.input.shape[1] + (0 if a.past is None else a.past.shape[3])
    return {"mask_index": _right_padded(a.mask_index, len(a.input), keys)}


def key_count(a: Named) -> int:
    """Counts the keys of MultiHeadAttention or GroupQueryAttention, cached and new."""
    key = a.query if a.key is None else a.key
    return int(key.shape[2 if len(key.shape) == 4 else 1] + (0 if a.past_key is None else a.past_key.shape[2]))


def _quantised_attention(a: Named) -> Domains:
    # These keep the scores near 1, as in a model. With large ones, a softmax just picks one key.
    scale = 1 / (64 * math.sqrt(a.weight.shape[0]))
    return {
        **quantised(a.input, "input", "input_zero_point"),
        **quantised(a.weight, "weight", "weight_zero_point"),
        "input_scale": SCALES,
        "weight_scale": Between(scale / 2, scale),
        "mask_index": Derived(),
    }


def _group_query_values(a: Named) -> Domains:
    rows = 0 if a.cos_cache is None else a.cos_cache.shape[0] - a.query.shape[1] + 1
    return {
        "seqlens_k": Derived(),
        "total_sequence_length": Derived(),
        "position_ids": Index(max(rows, 1)),
        **_ROTATIONS,
    }


def _cache_lengths(a: Named) -> Mapping[str, Tensor]:
    """A length that the case does not give is 0 so far. It follows from the other one, or else the cache is full."""
    total = int(a.total_sequence_length) or (int(a.seqlens_k.max()) + 1 if a.seqlens_k.any() else key_count(a))
    return {
        "seqlens_k": torch.full_like(a.seqlens_k, total - 1),
        "total_sequence_length": torch.full_like(a.total_sequence_length, total),
    }


def _without_padding(a: Named, outputs: list[Any]) -> list[Any]:
    """What lies past the end of a sequence is unspecified, in the output and in the cache."""

    def masked(tensor: Tensor) -> Tensor:
        last = a.seqlens_k.view(-1, *[1] * (tensor.dim() - 1))
        return tensor.masked_fill(torch.arange(tensor.shape[-2], device=tensor.device)[:, None] > last, 0)

    return [masked(each) if isinstance(each, Tensor) else each for each in outputs]


def _attention(values: Callable[[Named], Domains]) -> Rule:
    return Rule(values=values, derive=_attention_mask, rows_differ_in_size=True)


def _norm(name: str) -> Rule:
    return Rule(
        terms=lambda a: getattr(a, name).shape[-1],
        is_searchable=lambda a: getattr(a, name).shape[-1] >= LEAST_NORMALISED,
    )


RULES = {
    **dict.fromkeys(["Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu"], Rule(terms=lambda _: 1)),
    "BiasAdd": Rule(terms=lambda _: 3),
    "SimplifiedLayerNormalization": Rule(
        terms=lambda a: math.prod(a.X.shape[a.axis :]),
        is_searchable=lambda a: math.prod(a.X.shape[a.axis :]) >= LEAST_NORMALISED,
    ),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _norm("input")),
    "EmbedLayerNormalization": Rule(
        values=_embed_layer_norm,
        derive=lambda a: {"mask": _right_padded(a.mask, *a.input_ids.shape)},
        terms=lambda a: a.word_embedding.shape[-1],
    ),
    "FusedMatMul": Rule(accuracy=Accuracy.SUM),
    "FusedConv": Rule(terms=lambda a: math.prod(a.W.shape[1:]), is_convolution=True),
    "MatMulNBits": Rule(values=_matmul_nbits, terms=lambda a: a.K),
    "GatherBlockQuantized": Rule(
        values=lambda a: {
            "data": BYTES,
            "zero_points": BYTES,
            "indices": Index(a.data.shape[a.gather_axis], wraps=True),
        },
        terms=lambda _: 1,
    ),
    "RotaryEmbedding": Rule(values=_rotary_embedding, terms=lambda _: 2),
    "Attention": _attention(lambda a: {"weights": Signed(max(a.weights.shape[0], 1) ** -0.5), "mask_index": Derived()}),
    "QAttention": _attention(_quantised_attention),
    "MultiHeadAttention": Rule(
        values=lambda _: {"key_padding_mask": Derived()},
        derive=lambda a: {"key_padding_mask": _right_padded(a.key_padding_mask, len(a.query), key_count(a))},
        rows_differ_in_size=True,
    ),
    "GroupQueryAttention": Rule(
        values=_group_query_values, derive=_cache_lengths, canonical=_without_padding, rows_differ_in_size=True
    ),
}
