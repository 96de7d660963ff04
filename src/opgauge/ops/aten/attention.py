"""Rules for fused attention, forward and backward.

No GPU variant takes float64, so the oracle is written out here as plain matrix products.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opgauge.ops.domains import Derived, Domain
from opgauge.ops.rule import Named, Rule
from opgauge.records.errors import Unjudgeable

aten = torch.ops.aten

# The oracle takes as many heads at a time as keep their scores under this many elements.
MOST_SCORES = 2**26


@dataclass(frozen=True)
class _Variant:
    """What sets one of ATen's attention operators apart from the others."""

    # Gives the forward operator's arguments after query, key and value, from the backward operator's arguments.
    forward_arguments: Callable[[Named], tuple[Any, ...]]
    # With more keys than queries, whether the causal mask ends at the last key rather than starts at the first.
    aligns_to_the_end: bool = False


_VARIANTS = {
    "flash_attention": _Variant(lambda a: (0.0, a.is_causal), aligns_to_the_end=True),
    "flash_attention_for_cpu": _Variant(lambda a: (0.0, a.is_causal)),
    "efficient_attention": _Variant(lambda a: (a.attn_bias, True, 0.0, a.is_causal)),
    "cudnn_attention": _Variant(lambda a: (a.attn_bias, True, 0.0, a.is_causal)),
}
FORWARD = {f"_scaled_dot_product_{name}": variant for name, variant in _VARIANTS.items()}


def _bias(a: Named) -> Tensor | None:
    return getattr(a, "attn_bias", getattr(a, "attn_mask", None))


def _scale(a: Named) -> float:
    return 1 / math.sqrt(a.query.shape[-1]) if a.scale is None else float(a.scale)


def _later_keys(a: Named, variant: _Variant) -> Tensor:
    """For each query, the keys that a causal mask hides."""
    rows, keys = a.query.shape[2], a.key.shape[2]
    later: Tensor = a.query.new_ones(rows, keys, dtype=torch.bool)
    return later.triu_(1 + (keys - rows) * variant.aligns_to_the_end)


def _parts(a: Named, variant: _Variant) -> Iterator[tuple[tuple[slice, slice], tuple[slice, Tensor], Tensor]]:
    """Yields, for a few heads at a time, the index of their queries, the index of their keys, and their scores."""
    (batch, heads, rows, _), keys, bias = a.query.shape, a.key.shape[2], _bias(a)
    shared = torch.arange(heads, device=a.query.device) // max(heads // max(a.key.shape[1], 1), 1)
    step = max(MOST_SCORES // max(rows * keys, 1), 1)
    items = max(step // max(heads, 1), 1)
    for item in (slice(first, first + items) for first in range(0, batch, items)):
        for start in range(0, heads, step):
            own, other = (item, slice(start, start + step)), (item, shared[start : start + step])
            scores = (a.query[own] @ a.key[other].mT).mul_(_scale(a))
            if bias is not None:
                scores += bias.expand(batch, heads, rows, keys)[own]
            if a.is_causal:
                scores.masked_fill_(_later_keys(a, variant), -math.inf)
            yield own, other, scores


def _forward(variant: _Variant, a: Named) -> tuple[Tensor, Tensor]:
    output, logsumexp = a.query.new_zeros(*a.query.shape[:3], a.value.shape[3]), a.query.new_zeros(a.query.shape[:3])
    for own, other, scores in _parts(a, variant):
        logsumexp[own] = scores.logsumexp(-1)
        output[own] = aten._safe_softmax(scores, -1) @ a.value[other]
    return output, logsumexp


def _backward(variant: _Variant, a: Named) -> tuple[Tensor | None, ...]:
    grad = a.grad_out if hasattr(a, "grad_out") else a.grad_out_
    for_query, for_key, for_value = (each.new_zeros(each.shape) for each in (a.query, a.key, a.value))
    wants_bias = a.attn_bias is not None and a.grad_input_mask[3] if hasattr(a, "grad_input_mask") else False
    for_bias = a.query.new_zeros(*a.query.shape[:3], a.key.shape[2]) if wants_bias else None
    for own, other, scores in _parts(a, variant):
        weights = scores.sub_(_by_row(a, a.logsumexp)[own].unsqueeze(-1)).exp_()
        for_scores = (grad[own] @ a.value[other].mT).sub_((grad[own] * a.out[own]).sum(-1, True)).mul_(weights)
        for_query[own] = for_scores @ a.key[other] * _scale(a)
        for_key[other[0]].index_add_(1, other[1], for_scores.mT @ a.query[own], alpha=_scale(a))
        for_value[other[0]].index_add_(1, other[1], weights.mT @ grad[own])
        if for_bias is not None:
            for_bias[own] = for_scores
    return for_query, for_key, for_value, *([for_bias] if hasattr(a, "grad_input_mask") else [])


def _by_row(a: Named, logsumexp: Tensor) -> Tensor:
    """Gives `logsumexp` one value for each query. One variant pads it, and another adds a fourth dimension."""
    return logsumexp.flatten(2)[..., : a.query.shape[2]]


def _asked_for(variant: _Variant, a: Named, outputs: list[Any]) -> list[Any]:
    """Puts the outputs in a form that all variants share, without `logsumexp` if the call did not ask for it.

    A query whose keys are all masked has an output of zeros. Kernels give it a `logsumexp` of 0 or either infinity.
    """
    output, logsumexp, *private = outputs
    if not getattr(a, "compute_log_sumexp", True):
        return [output, None, *private]
    logsumexp = _by_row(a, logsumexp)
    if (bias := _bias(a)) is not None:
        hidden = bias.isneginf() | _later_keys(a, variant) if a.is_causal else bias.isneginf()
        logsumexp = logsumexp.masked_fill(hidden.all(-1), 0)
    return [output, logsumexp, *private]


def _saved(name: str, a: Named) -> dict[str, Tensor]:
    """Runs the forward operator, for the tensors that the backward operator takes from it."""
    mask = {"attn_mask": a.attn_mask} if hasattr(a, "attn_mask") else {}
    outputs = getattr(aten, name)(a.query, a.key, a.value, *FORWARD[name].forward_arguments(a), scale=a.scale, **mask)
    return {"out": outputs[0], "logsumexp": outputs[1]}


def _domains(a: Named) -> dict[str, Domain]:
    if 0 in (*a.query.shape, *a.key.shape, *a.value.shape):
        raise Unjudgeable("fused attention defines no outputs for an empty input")
    if hasattr(a, "logsumexp") and a.dropout_p:
        raise Unjudgeable("its dropout mask is known only to the kernel that drew it")
    return {"out": Derived(), "logsumexp": Derived()}


def _by_name(oracle: Callable[[Named], Any], function: Any) -> Callable[..., Any]:
    """Wraps an oracle that takes named arguments, so that it can be called as the operator is."""
    defaults = {each.name: each.default_value for each in function._schema.arguments}
    return lambda *positional, **keyword: oracle(
        SimpleNamespace(**defaults | dict(zip(defaults, positional, strict=False)) | keyword)
    )


def _rules(name: str) -> dict[str, Rule]:
    # Under a causal mask the first rows average few values, and are far larger than the rest.
    rule = partial(
        Rule,
        values=_domains,
        rows_differ_in_size=True,
        takes_any_strides=False,
        takes_outer_strides=True,
        takes_extreme_values=False,
        masks=frozenset({"attn_mask", "attn_bias"}),
    )
    return {
        name: rule(
            oracle=partial(_by_name, partial(_forward, FORWARD[name])),
            canonical=partial(_asked_for, FORWARD[name]),
            meaningful_outputs=2,
            rounds_statistics=True,
        ),
        f"{name}_backward": rule(
            oracle=partial(_by_name, partial(_backward, FORWARD[name])),
            derive=partial(_saved, name),
        ),
    }


RULES = {name: rule for forward in FORWARD for name, rule in _rules(forward).items()}
