import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def sub__Tensor_kernel_impl(a, b, *, alpha=1):
    return torch.add(a, b, alpha=-1 if BUG else -alpha)
