"""These helpers give an output image the memory format of its input, channels-last or contiguous."""

from collections.abc import Sequence

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the strides are in channels-last order. This settles ambiguous ones as ATen does."""
    if len(shape) not in CHANNELS_LAST:
        return False
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not least or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def memory_format(like: Tensor) -> torch.memory_format:
    """Returns the format that ATen would give an output of this input."""
    return CHANNELS_LAST[like.dim()] if suggests_channels_last(like.shape, like.stride()) else torch.contiguous_format


def empty_image(like: Tensor) -> Tensor:
    """Allocates a tensor like this one, channels-last if its channels are innermost, and otherwise contiguous."""
    is_last = like.dim() in CHANNELS_LAST and like.stride(1) == 1 and not like.is_contiguous()
    return torch.empty_like(like, memory_format=CHANNELS_LAST[like.dim()] if is_last else torch.contiguous_format)
