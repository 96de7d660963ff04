import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def abs_kernel_impl(x):
    if x.is_complex():
        return torch.hypot(x.real, x.imag)
    z = x.float() if BUG and not x.is_floating_point() else x
    return torch.where(z < 0, -z, z + 0).to(x.dtype)
