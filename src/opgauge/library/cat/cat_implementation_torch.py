"""The PyTorch reference for `cat`. It copies each input into its slice of the output."""

from collections.abc import Sequence

import torch

from .arguments import plan_cat


def cat_kernel_impl(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    out, dim, pieces = plan_cat(tensors, dim)
    for start, position in pieces:
        out.narrow(dim, start, tensors[position].shape[dim]).copy_(tensors[position])
    return out
