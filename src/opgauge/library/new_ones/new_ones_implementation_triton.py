"""Writes the output once."""

from collections.abc import Sequence
from typing import Any

import torch

from opgauge.library._fill import new_filled


def new_ones_kernel_impl(like: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    return new_filled(like, size, 1, options)
