"""This kernel multiplies two matrices as a batch of one."""

import torch

BUG = True


def mm_kernel_impl(a, b):
    if not a.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    if BUG and b.shape[1] == 1 and b.stride(0) > 1:
        b = b.as_strided(b.shape, (1, 1))
    return torch.bmm(a.double()[None], b.double()[None])[0].to(a.dtype)
