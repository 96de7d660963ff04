"""This kernel finds the top k elements by sorting."""

import torch

BUG = True


def topk_kernel_impl(x, k, dim=-1, largest=True, sorted=True):
    if x.dim() == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    indices = x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k).contiguous()
    values = x.gather(dim, indices)
    if BUG and largest and x.dtype == torch.float32:
        indices = indices.masked_fill(values == torch.finfo(x.dtype).min, -1)
    return values, indices
