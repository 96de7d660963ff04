"""This kernel for `new_empty_strided` only allocates. It moves no bytes, and is the same on every device."""

from collections.abc import Sequence
from typing import Any

import torch

from .._creation.allocation import options_like


def new_empty_strided_kernel_impl(
    like: torch.Tensor, size: Sequence[int], stride: Sequence[int], **options: Any
) -> torch.Tensor:
    return torch.empty_strided(size, stride, **options_like(like, options))
