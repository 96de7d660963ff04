"""The PyTorch reference for `new_full`. It allocates the output and fills it."""

from collections.abc import Sequence
from typing import Any

import torch

from .._creation.allocation import allocate


def new_full_kernel_impl(like: torch.Tensor, size: Sequence[int], fill_value: float, **options: Any) -> torch.Tensor:
    return allocate(like, size, options).fill_(fill_value)
