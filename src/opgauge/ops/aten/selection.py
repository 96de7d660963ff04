"""Rules for operators that return indices, such as `argmax` and `sort`.

Ties may go either way, so an index is judged by the value that it picks from the input.
"""

from typing import Any

import torch

from opgauge.ops.domains import Derived
from opgauge.ops.rule import Accuracy, Named, Rule

aten = torch.ops.aten


def _picked(source: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < source.shape[dim]:
        raise ValueError(f"an index is outside 0 to {source.shape[dim] - 1}")
    return source.gather(dim, indices)


def _reduced(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of max, min, argmax or argmin with their values. Some overloads return no index."""
    if not hasattr(a, "dim") or a.self.dim() == 0:
        return outputs
    source, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim)
    shape = list(source.shape)
    shape[dim] = 1
    return [*outputs[:-1], _picked(source, dim, outputs[-1].reshape(shape)).view(outputs[-1].shape)]


def _ranked(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of topk or sort with their values, unless a stable sort leaves only one right answer."""
    values, indices = outputs
    if a.self.dim() == 0 or getattr(a, "stable", False):
        return outputs
    picked = _picked(a.self, a.dim, indices)
    if (indices.sort(a.dim).values.diff(dim=a.dim) == 0).any():
        raise ValueError("an index is repeated")
    if getattr(a, "sorted", True):
        return [values, picked]
    values, order = values.sort(a.dim)
    return [values, picked.gather(a.dim, order)]


def _pooled(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of max pooling with their values, and checks that each lies in its own window."""
    values, indices = outputs
    picked = _picked(a.self.flatten(-2), -1, indices.flatten(-2)).view(indices.shape)
    width = a.self.shape[-1]
    for dim, coordinate in ((-2, indices // width), (-1, indices % width)):
        size, stride, padding, dilation = (
            each if isinstance(each, int) else each[dim % len(each)]
            for each in (a.kernel_size, a.stride or a.kernel_size, a.padding, a.dilation)
        )
        starts = torch.arange(indices.shape[dim], device=indices.device) * stride - padding
        within = coordinate - (starts[:, None] if dim == -2 else starts)
        if ((within < 0) | (within >= size * dilation) | (within % dilation != 0)).any():
            raise ValueError("an index is outside its window")
    return [values, picked]


def _pooling_indices(a: Named) -> dict[str, torch.Tensor]:
    return {
        "indices": aten.max_pool2d_with_indices(a.self, a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode)[1]
    }


RULES = {
    **dict.fromkeys(["max", "min", "argmax", "argmin"], Rule(accuracy=Accuracy.EXACT, canonical=_reduced)),
    **dict.fromkeys(["topk", "sort"], Rule(accuracy=Accuracy.EXACT, canonical=_ranked)),
    "max_pool2d_with_indices": Rule(accuracy=Accuracy.EXACT, canonical=_pooled),
    "max_pool2d_with_indices_backward": Rule(
        accuracy=Accuracy.SUM, values=lambda _: {"indices": Derived()}, derive=_pooling_indices
    ),
}
