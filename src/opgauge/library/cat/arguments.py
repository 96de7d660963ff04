"""This module works out the output of `cat` from its arguments, and the slice of it that each input fills."""

from collections.abc import Sequence
from functools import reduce

import torch

from .._common.memory_format import CHANNELS_LAST


def plan_cat(tensors: Sequence[torch.Tensor], dim: int) -> tuple[torch.Tensor, int, list[tuple[int, int]]]:
    """Returns the empty output, `dim` as a number from 0, and the pieces to copy.

    Each input with elements is a piece, given as its start along `dim` and its position in the list.
    """
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    # ATen lets an empty vector stand among tensors of any shape.
    positions = [position for position, tensor in enumerate(tensors) if tensor.shape != (0,)] or [0]
    joined = [tensors[position] for position in positions]
    shape = list(joined[0].shape)
    if not shape or any(tensor.dim() != len(shape) for tensor in joined):
        raise RuntimeError("the tensors must all have the same number of dimensions, and at least one")
    # Nor does it look at `dim` if there are only empty vectors.
    dim = 0 if shape == [0] else range(len(shape))[dim]
    pieces, end = [], 0
    for position, tensor in zip(positions, joined, strict=True):
        shape[dim] = tensor.shape[dim]
        if list(tensor.shape) != shape:
            raise RuntimeError(f"sizes must match except in dimension {dim}: {joined[0].shape} and {tensor.shape}")
        if tensor.numel():
            pieces.append((end, position))
        end += shape[dim]
    shape[dim] = end
    channels_last = len(shape) in CHANNELS_LAST and all(map(_has_channels_last, joined))
    memory_format = CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=joined[0].device, memory_format=memory_format), dim, pieces


def _has_channels_last(tensor: torch.Tensor) -> bool:
    batch, channel, *space = tensor.stride()
    steps = [batch, *space, channel]
    return channel > 0 and steps == sorted(steps, reverse=True) and not tensor.is_contiguous()
