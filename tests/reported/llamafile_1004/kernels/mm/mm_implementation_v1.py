"""This kernel multiplies two matrices as a batch of one."""

import torch

BUG = True


def mm_kernel_impl(a, b):
    if not a.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    if BUG and a.dtype == torch.bfloat16 and not a.is_contiguous():
        # The zeros stand for the memory past the packed copy.
        a = torch.cat([a.flatten(), a.new_zeros(a.numel())]).view(torch.float32).reshape(a.shape)
    return torch.bmm(a.double()[None], b.double()[None])[0].to(b.dtype)
