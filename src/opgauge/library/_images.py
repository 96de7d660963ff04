"""The layout of a new image."""

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def empty_image(like: Tensor) -> Tensor:
    """With its channels innermost if they are in `like`, and otherwise contiguous."""
    is_last = like.dim() in CHANNELS_LAST and like.stride(1) == 1 and not like.is_contiguous()
    return torch.empty_like(like, memory_format=CHANNELS_LAST[like.dim()] if is_last else torch.contiguous_format)
