"""This kernel finds the top k elements by sorting, and writes them to the caller's tensors."""

import torch

BUG = True


def store(out, result):
    if out.shape != result.shape:
        out.resize_(result.shape)
    target = out.as_strided(out.shape, (1,)) if BUG and out.dim() == 1 and out.stride(0) > 1 else out
    target.copy_(result)
    return out


def topk__values_kernel_impl(x, k, dim=-1, largest=True, sorted=True, *, values, indices):
    if x.dim() == 0:
        return store(values, x), store(indices, torch.zeros((), dtype=torch.int64))
    order = x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    return store(values, x.gather(dim, order)), store(indices, order)
