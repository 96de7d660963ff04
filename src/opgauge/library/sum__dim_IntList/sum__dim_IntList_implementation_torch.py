"""The PyTorch reference for `sum`. It sums pairwise, by folding each dimension in half until one element is left."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.dtypes import widened
from .arguments import summed_dims, summed_dtype


def sum__dim_IntList_kernel_impl(
    self: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    dims, dtype = summed_dims(self, dim), summed_dtype(self, dtype)
    sums = (widened(self.to(dtype)) if dtype.is_floating_point else self.to(dtype)).clone()
    for each in dims:
        if sums.shape[each] == 0:
            sums = sums.new_zeros((*sums.shape[:each], 1, *sums.shape[each + 1 :]))
        while (size := sums.shape[each]) > 1:
            half = size // 2
            sums.narrow(each, 0, half).add_(sums.narrow(each, size - half, half))
            sums = sums.narrow(each, 0, size - half)
    return (sums if keepdim else sums.squeeze(tuple(dims))).to(dtype, memory_format=torch.contiguous_format, copy=True)
