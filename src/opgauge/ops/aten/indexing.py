"""Rules for operators that take indices, which must lie within the tensor that they index."""

import math

import torch

from opgauge.ops.domains import (
    Between,
    Coordinates,
    Counts,
    Derived,
    DistinctIndex,
    Domain,
    Index,
    Offsets,
    Positive,
    Signed,
)
from opgauge.ops.rule import Accuracy, Named, Rule
from opgauge.records.arguments import Dtype
from opgauge.records.errors import Unjudgeable

aten = torch.ops.aten

# ATen follows the strides of these, and takes a bag's indices and offsets to be contiguous.
_BAG_DATA = frozenset({"weight", "per_sample_weights", "grad"})
# The bins of `bincount`, where its call names no more.
LEAST_BINS = 64


def _rows_below(size: int, a: Named) -> dict[str, Domain]:
    return {"indices": Index(size, planted=(a.padding_idx,) if 0 <= a.padding_idx < size else ())}


def _size_along_dim(a: Named) -> int:
    return int(a.self.shape[a.dim]) if a.self.shape else 1


def _along_dim(a: Named) -> dict[str, Domain]:
    return {"index": Index(_size_along_dim(a))}


def _scattered(a: Named) -> dict[str, Domain]:
    """Avoids repeated indices where they would write different values, since it is undefined which one stays."""
    is_unordered = hasattr(a, "reduce") or not hasattr(a, "src")
    return _along_dim(a) if is_unordered else {"index": DistinctIndex(_size_along_dim(a), a.dim)}


def _flattened(a: Named) -> dict[str, Domain]:
    """For `take` and `put`. As with `scatter`, it is undefined which of two writes to one element stays."""
    may_repeat = getattr(a, "accumulate", True)
    return {"index": Index(a.self.numel, wraps=True) if may_repeat else DistinctIndex(a.self.numel)}


def _repeats(a: Named) -> dict[str, Domain]:
    return {"repeats": Between(0, 4) if a.output_size is None else Counts(a.output_size)}


def _require_matching_total(a: Named) -> None:
    """One number of repeats for all of `self` is left to the baseline."""
    is_listed = not hasattr(a, "self") or torch.as_tensor(a.repeats).numel() > 1
    if is_listed and a.output_size is not None and int(a.repeats.sum()) != a.output_size:
        raise Unjudgeable("its repeats do not add up to `output_size`, which on CUDA is a device-side assert")


def _index_list(a: Named) -> dict[str, Domain]:
    """Gives domains to a list of indices and masks, as in `self[i, :, mask]`."""
    sizes, dim = {}, 0
    for position, spec in enumerate(a.indices):
        is_mask = spec is not None and spec.dtype in (Dtype.b8, Dtype.u8)
        if spec is not None and not is_mask:
            sizes[position] = a.self.shape[dim]
        dim += len(spec.shape) if is_mask else 1
    # Whatever in the list is not an index is a mask.
    domains: dict[str, Domain] = {"indices": Signed()}
    domains |= {f"indices[{i}]": Index(size, wraps=True) for i, size in sizes.items()}
    if sizes and hasattr(a, "values") and not a.accumulate and a.values.numel > 1:
        count = math.prod(torch.broadcast_shapes(*(a.indices[i].shape for i in sizes)))
        able = [i for i, size in sizes.items() if a.indices[i].numel == count <= size]
        if not able and any(a.indices[i].values is None for i in sizes):
            raise Unjudgeable("none of its indices can be kept free of repeats, whose result is undefined")
        domains |= {f"indices[{i}]": DistinctIndex(sizes[i]) for i in able[:1]}
    return domains


def _bags(a: Named) -> dict[str, Domain]:
    offsets = Offsets(a.indices.numel, closed=getattr(a, "include_last_offset", False))
    return _rows_below(a.weight.shape[0], a) | {"offsets": offsets, "offset2bag": Derived()}


def _bag_of_each_index(a: Named) -> dict[str, torch.Tensor]:
    positions = torch.arange(len(a.indices), device=a.indices.device)
    return {"offset2bag": torch.searchsorted(a.offsets.contiguous(), positions, right=True).to(a.indices.dtype) - 1}


def _classes(a: Named) -> dict[str, Domain]:
    target = Index(a.self.shape[min(len(a.self.shape) - 1, 1)], planted=(a.ignore_index,))
    return {"target": target, "weight": Positive(), "total_weight": Derived()}


def _total_weight(a: Named) -> dict[str, torch.Tensor]:
    forward = aten.nll_loss_forward if a.self.dim() <= 2 else aten.nll_loss2d_forward
    return {"total_weight": forward(a.self, a.target, a.weight, a.reduction, a.ignore_index)[1]}


RULES = {
    "embedding": Rule(accuracy=Accuracy.EXACT, values=lambda a: _rows_below(a.weight.shape[0], a)),
    "embedding_dense_backward": Rule(
        accuracy=Accuracy.SUM, values=lambda a: _rows_below(a.num_weights, a), terms=lambda a: a.indices.numel
    ),
    # Their other outputs are saved for the backward pass, and differ from one of ATen's paths to the next.
    **dict.fromkeys(
        ["_embedding_bag", "_embedding_bag_forward_only"],
        Rule(values=_bags, meaningful_outputs=1, takes_any_strides=False, strided=_BAG_DATA),
    ),
    "_embedding_bag_per_sample_weights_backward": Rule(
        accuracy=Accuracy.SUM,
        values=_bags,
        derive=_bag_of_each_index,
        takes_any_strides=False,
        strided=_BAG_DATA,
        terms=lambda a: a.weight.shape[1],
    ),
    **dict.fromkeys(["gather", "index_select", "index_fill"], Rule(accuracy=Accuracy.EXACT, values=_along_dim)),
    **dict.fromkeys(
        ["index_add", "index_reduce", "scatter_add", "scatter_reduce"], Rule(accuracy=Accuracy.SUM, values=_along_dim)
    ),
    "take": Rule(accuracy=Accuracy.EXACT, values=_flattened),
    "put": Rule(accuracy=Accuracy.SUM, values=_flattened),
    "bincount": Rule(accuracy=Accuracy.SUM, values=lambda a: {"self": Index(max(a.minlength, LEAST_BINS))}),
    "repeat_interleave": Rule(accuracy=Accuracy.EXACT, values=_repeats, require_safe=_require_matching_total),
    "embedding_renorm": Rule(values=lambda a: {"indices": Index(a.self.shape[0])}),
    "scatter": Rule(accuracy=Accuracy.SUM, values=_scattered),
    "index_copy": Rule(accuracy=Accuracy.EXACT, values=lambda a: {"index": DistinctIndex(_size_along_dim(a))}),
    "index": Rule(accuracy=Accuracy.EXACT, values=_index_list),
    **dict.fromkeys(["index_put", "_index_put_impl"], Rule(accuracy=Accuracy.SUM, values=_index_list)),
    **dict.fromkeys(
        ["nll_loss_forward", "nll_loss2d_forward"],
        Rule(accuracy=Accuracy.SUM, values=_classes, terms=lambda a: a.target.numel),
    ),
    **dict.fromkeys(
        ["nll_loss_backward", "nll_loss2d_backward"],
        Rule(accuracy=Accuracy.SUM, values=_classes, derive=_total_weight, terms=lambda _: 1),
    ),
    "multi_margin_loss": Rule(values=lambda a: {"target": Index(a.self.shape[-1] if a.self.shape else 1)}),
    "_sparse_coo_tensor_with_dims_and_tensors": Rule(
        accuracy=Accuracy.EXACT,
        values=lambda a: {"indices": Coordinates(tuple(a.size[: a.sparse_dim]), axis=0)},
        canonical=lambda _, outputs: [outputs[0].double().to_dense()],
    ),
}
