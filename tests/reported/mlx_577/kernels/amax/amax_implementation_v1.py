"""This kernel finds maxima by folding each reduced dimension in half until one element is left."""

import torch

BUG = True


def amax_kernel_impl(x, dim=(), keepdim=False):
    if x.dim() == 0:
        return x.clone()
    dims = [dim] if isinstance(dim, int) else list(dim) or range(x.dim())
    dims = [each % x.dim() for each in dims]
    larger = torch.fmax if BUG else torch.maximum
    for each in dims:
        while (size := x.shape[each]) > 1:
            half = (size + 1) // 2
            x = larger(x.narrow(each, 0, half), x.narrow(each, size - half, half))
    return (x if keepdim else x.squeeze(dims)).clone(memory_format=torch.contiguous_format)
