"""Rules for operators that return indices, such as `argmax` and `sort`.

They follow PyTorch's documentation on ties. It promises the first of equal values for `argmax`, `argmin`, `max`, `min`
and a stable sort. Everywhere else a tie may go either way, so an index is judged by the value that it picks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opgauge.ops.domains import Between, Derived, Domain, Signed, Sorted
from opgauge.ops.rule import Accuracy, Named, Rule

aten = torch.ops.aten

_WHOLE = (-1, 0, 1)


def _picked(source: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < source.shape[dim]:
        raise ValueError(f"an index is outside 0 to {source.shape[dim] - 1}")
    return source.gather(dim, indices)


def _reduced(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of a reduction such as `median` with their values. Some overloads return no index."""
    if not hasattr(a, "dim") or a.self.dim() == 0:
        return outputs
    source, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim)
    shape = list(source.shape)
    shape[dim] = 1
    return [*outputs[:-1], _picked(source, dim, outputs[-1].reshape(shape)).view(outputs[-1].shape)]


def _first_of_equals(a: Named, outputs: list[Any]) -> list[Any]:
    """Keeps the indices of max, min, argmax or argmin. No NaN equals another, so the index of any NaN becomes -1."""
    if not hasattr(a, "dim") or a.self.dim() == 0:
        return outputs
    return [*outputs[:-1], outputs[-1].masked_fill(_reduced(a, outputs)[-1].isnan(), -1)]


def _running(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of cummax or cummin with their values, and checks that none points ahead."""
    values, indices = outputs
    if a.self.dim() == 0:
        return outputs
    if (indices.movedim(a.dim, -1) > torch.arange(a.self.shape[a.dim], device=indices.device)).any():
        raise ValueError("an index points past its own position")
    return [values, _picked(a.self, a.dim, indices)]


def _ranked(a: Named, outputs: list[Any]) -> list[Any]:
    """Replaces the indices of topk, sort or argsort with their values. A stable sort has only one right answer."""
    indices = outputs[-1]
    if a.self.dim() == 0 or getattr(a, "stable", False):
        return outputs
    picked = _picked(a.self, a.dim, indices)
    if (indices.sort(a.dim).values.diff(dim=a.dim) == 0).any():
        raise ValueError("an index is repeated")
    if getattr(a, "sorted", True):
        return [*outputs[:-1], picked]
    values, order = outputs[0].sort(a.dim)
    return [values, picked.gather(a.dim, order)]


def _in_sliding_window(a: Named, dim: int, found: torch.Tensor) -> torch.Tensor:
    size, stride, padding, dilation = (
        each if isinstance(each, int) else each[dim % len(each)]
        for each in (a.kernel_size, a.stride or a.kernel_size, a.padding, a.dilation)
    )
    within = found - (torch.arange(found.shape[-1], device=found.device) * stride - padding)
    inside: torch.Tensor = (within >= 0) & (within < size * dilation) & (within % dilation == 0)
    return inside


def _in_adaptive_window(a: Named, dim: int, found: torch.Tensor) -> torch.Tensor:
    size, count = a.self.shape[dim], found.shape[-1]
    window = torch.arange(count, device=found.device)
    inside: torch.Tensor = ((found + 1) * count > window * size) & (found * count < (window + 1) * size)
    return inside


def _pooling(dims: int, in_window: Callable[[Named, int, torch.Tensor], torch.Tensor]) -> Rule:
    """A rule for max pooling over the last `dims` dimensions, in which each index must lie in its own window.

    `in_window` gets a dimension and the indices' coordinates along it, with that dimension moved to the end.
    """

    def canonical(a: Named, outputs: list[Any]) -> list[Any]:
        values, indices = outputs
        picked = _picked(a.self.flatten(-dims), -1, indices.flatten(-dims)).view(indices.shape)
        for dim in range(-1, -dims - 1, -1):
            if not in_window(a, dim, (indices % a.self.shape[dim]).movedim(dim, -1)).all():
                raise ValueError("an index is outside its window")
            indices = indices // a.self.shape[dim]
        return [values, picked]

    return Rule(accuracy=Accuracy.EXACT, canonical=canonical)


def _pooling_backward(indices: Callable[[Named], torch.Tensor]) -> Rule:
    return Rule(
        accuracy=Accuracy.SUM, values=lambda _: {"indices": Derived()}, derive=lambda a: {"indices": indices(a)}
    )


def _sliding_indices(dims: int, a: Named) -> torch.Tensor:
    forward = getattr(aten, f"max_pool{dims}d_with_indices")
    indices: torch.Tensor = forward(a.self, a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode)[1]
    return indices


def _adaptive_indices(dims: int, a: Named) -> torch.Tensor:
    indices: torch.Tensor = getattr(aten, f"adaptive_max_pool{dims}d")(a.self, a.grad_output.shape[-dims:])[1]
    return indices


def _buckets(a: Named) -> dict[str, Domain]:
    """Plants whole numbers among the values, since only one that equals a boundary shows which side it goes to."""
    has_sorter = getattr(a, "sorter", None) is not None
    boundaries = Between(-3, 3, planted=_WHOLE) if has_sorter else Sorted()
    return {
        "self": Signed(planted=_WHOLE),
        "sorter": Derived(),
        "sorted_sequence": boundaries,
        "boundaries": boundaries,
    }


def _sorter(a: Named) -> dict[str, torch.Tensor]:
    return {"sorter": a.sorted_sequence.argsort(stable=True)}


RULES = {
    **dict.fromkeys(["max", "min", "argmax", "argmin"], Rule(accuracy=Accuracy.EXACT, canonical=_first_of_equals)),
    **dict.fromkeys(["median", "nanmedian", "kthvalue", "mode"], Rule(accuracy=Accuracy.EXACT, canonical=_reduced)),
    **dict.fromkeys(["cummax", "cummin"], Rule(accuracy=Accuracy.EXACT, canonical=_running)),
    **dict.fromkeys(["topk", "sort", "argsort"], Rule(accuracy=Accuracy.EXACT, canonical=_ranked)),
    **{f"max_pool{dims}d_with_indices": _pooling(dims, _in_sliding_window) for dims in (1, 2, 3)},
    **{f"adaptive_max_pool{dims}d": _pooling(dims, _in_adaptive_window) for dims in (1, 2, 3)},
    **{f"max_pool{dims}d_with_indices_backward": _pooling_backward(partial(_sliding_indices, dims)) for dims in (2, 3)},
    **{f"adaptive_max_pool{dims}d_backward": _pooling_backward(partial(_adaptive_indices, dims)) for dims in (2, 3)},
    **dict.fromkeys(["searchsorted", "bucketize"], Rule(accuracy=Accuracy.EXACT, values=_buckets, derive=_sorter)),
}
