"""This kernel for `new_empty` only allocates. It moves no bytes, and is the same on every device."""

from collections.abc import Sequence
from typing import Any

import torch

from .._creation.allocation import allocate


def new_empty_kernel_impl(like: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    return allocate(like, size, options)
