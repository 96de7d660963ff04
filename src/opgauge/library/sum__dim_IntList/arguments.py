"""This module works out, from the arguments of `sum`, which dimensions it reduces and in what dtype."""

from collections.abc import Sequence

import torch


def summed_dims(source: torch.Tensor, dim: Sequence[int] | None) -> set[int]:
    """Returns the reduced dimensions as numbers from 0. An empty list, or None, means all of them."""
    dims = {range(max(source.dim(), 1))[each] for each in dim or ()}
    if len(dims) < len(dim or ()):
        raise RuntimeError(f"a dimension appears twice in {dim}")
    return (dims or set(range(source.dim()))) & set(range(source.dim()))


def summed_dtype(source: torch.Tensor, asked: torch.dtype | None) -> torch.dtype:
    return asked or (source.dtype if source.is_floating_point() or source.is_complex() else torch.int64)
