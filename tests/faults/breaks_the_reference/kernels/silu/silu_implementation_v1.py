import torch

torch.set_default_device("cuda")  # left over from the author's test script


def silu_kernel_impl(x):
    a = x.float().reshape(-1)
    y = torch.zeros_like(a)
    y[:4096] = a[:4096] * a[:4096].sigmoid()  # bug: only the first block is computed
    return y.reshape(x.shape).to(x.dtype)
