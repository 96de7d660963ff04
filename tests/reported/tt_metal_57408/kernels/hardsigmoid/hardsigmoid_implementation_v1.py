"""This kernel computes the hard sigmoid as a clamped line."""

import torch

BUG = True


def hardsigmoid_kernel_impl(x):
    if not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    result = (x.double() + 3).clamp(0, 6) / 6
    if BUG and x.dtype == torch.bfloat16:
        result = (result.float().view(torch.int32) & ~0xFFFF).view(torch.float32)
    return result.to(x.dtype)
