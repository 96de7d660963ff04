"""This kernel finds prefix sums by adding shifted copies, and doubles the shift each time."""

import torch

BUG = True


def cumsum_kernel_impl(x, dim, *, dtype=None):
    one_bit = BUG and x.dtype == torch.bool and dtype is None
    if dtype is None:
        dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.int64
    if dtype.is_complex:
        raise NotImplementedError("complex sums are not supported")
    sums = torch.atleast_1d(x).to(dtype).to(torch.float64 if dtype.is_floating_point else torch.int64, copy=True)
    size, shift = sums.shape[dim], 1
    while shift < size:
        sums.narrow(dim, shift, size - shift).add_(sums.narrow(dim, 0, size - shift).clone())
        shift *= 2
    return (sums & 1 if one_bit else sums).reshape(x.shape).contiguous().to(dtype)
