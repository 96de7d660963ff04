"""These helpers give an output image the memory format of its input, channels-last or contiguous."""

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def empty_image(like: Tensor) -> Tensor:
    """Allocates a tensor like this one, channels-last if its channels are innermost, and otherwise contiguous."""
    is_last = like.dim() in CHANNELS_LAST and like.stride(1) == 1 and not like.is_contiguous()
    return torch.empty_like(like, memory_format=CHANNELS_LAST[like.dim()] if is_last else torch.contiguous_format)
