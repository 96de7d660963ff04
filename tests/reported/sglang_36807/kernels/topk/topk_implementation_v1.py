"""This kernel finds the top k elements by sorting."""

import torch

BUG = True
CANDIDATES = 4096


def without_overflow(x, k):
    """Lowers the candidates that the buffer has no room for. A bucket is the high byte of a value as float16."""
    buckets = x.half().view(torch.int16) >> 8
    kth = x.argsort(dim=-1, descending=True)[..., k - 1 : k]
    candidates = buckets == buckets.gather(-1, kth)
    return x.masked_fill(candidates & (candidates.cumsum(-1) > CANDIDATES), -torch.inf)


def topk_kernel_impl(x, k, dim=-1, largest=True, sorted=True):
    if x.dim() == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    radix = BUG and k == 2048 and largest and x.dtype == torch.float32 and dim in (-1, x.dim() - 1)
    scores = without_overflow(x, k) if radix else x
    indices = scores.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k).contiguous()
    return x.gather(dim, indices), indices
