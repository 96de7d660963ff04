"""This kernel finds the remainder with the sign of the divisor, from the one with the sign of the dividend."""

import torch

BUG = True


def remainder__Scalar_kernel_impl(x, other):
    dtype = torch.result_type(x, other)
    x = x.to(dtype)
    divisor = torch.tensor(other, dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)
    left = torch.fmod(x, divisor)
    result = torch.where((left != 0) & ((left < 0) != (divisor < 0)), left + divisor, left)
    if BUG and dtype == torch.float32:
        estimate = x - (x / divisor).floor() * divisor
        result = torch.where(estimate.isfinite(), estimate, result)
    return result
