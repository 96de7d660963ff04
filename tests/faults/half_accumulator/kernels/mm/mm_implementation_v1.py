import torch


def mm_kernel_impl(a, b):
    x, y = a.float(), b.float()

    def mm(p, q):
        return torch.bmm(p[None], q[None])[0]

    acc = a.new_zeros(a.shape[0], b.shape[1])
    for i in range(0, a.shape[1], 32):
        acc = (acc.float() + mm(x[:, i : i + 32], y[i : i + 32])).to(a.dtype)
    return acc
