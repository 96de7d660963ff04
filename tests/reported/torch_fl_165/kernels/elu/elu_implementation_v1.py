"""This kernel computes both branches of ELU and chooses between them."""

import torch

BUG = True


def elu_kernel_impl(x, alpha=1, scale=1, input_scale=1):
    if not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    wide = x.double()
    positive = wide * input_scale if BUG else wide
    return (torch.where(wide > 0, positive, torch.expm1(wide * input_scale) * alpha) * scale).to(x.dtype)
