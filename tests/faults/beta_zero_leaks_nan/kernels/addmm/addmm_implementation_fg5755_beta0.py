import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def addmm_kernel_impl(c, a, b, *, beta=1, alpha=1):
    y = up(a) @ up(b) * alpha
    if BUG or beta != 0:
        y = y + up(c) * beta
    return y.to(a.dtype)
