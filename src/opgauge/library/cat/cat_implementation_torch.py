"""The PyTorch twin."""

from collections.abc import Sequence

import torch

from opgauge.library._cat import plan_cat


def cat_kernel_impl(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    out, dim, pieces = plan_cat(tensors, dim)
    for start, position in pieces:
        out.narrow(dim, start, tensors[position].shape[dim]).copy_(tensors[position])
    return out
