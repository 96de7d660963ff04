"""What `sum`'s arguments mean."""

from collections.abc import Sequence

import torch


def summed_dims(source: torch.Tensor, dim: Sequence[int] | None) -> set[int]:
    """No dimension at all means every one."""
    dims = {range(max(source.dim(), 1))[each] for each in dim or ()}
    if len(dims) < len(dim or ()):
        raise ValueError(f"a dimension appears twice in {dim}")
    return (dims or set(range(source.dim()))) & set(range(source.dim()))


def summed_dtype(source: torch.Tensor, asked: torch.dtype | None) -> torch.dtype:
    return asked or (source.dtype if source.is_floating_point() or source.is_complex() else torch.int64)
