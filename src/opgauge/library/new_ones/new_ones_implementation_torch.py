"""The PyTorch reference for `new_ones`. It allocates the output and fills it."""

from collections.abc import Sequence
from typing import Any

import torch

from .._creation.allocation import allocate


def new_ones_kernel_impl(like: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    return allocate(like, size, options).fill_(1)
