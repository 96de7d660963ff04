"""This kernel fills a new tensor with zeros, 4 KiB to a block. It reads nothing and writes the output once."""

from collections.abc import Sequence
from typing import Any

import torch

from .._common.replay import replayed
from .._creation.fill import new_filled


@replayed
def new_zeros_kernel_impl(like: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    return new_filled(like, size, 0, options)
