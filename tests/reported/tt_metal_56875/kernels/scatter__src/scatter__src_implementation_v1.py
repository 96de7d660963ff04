"""This kernel scatters by moving the dimension to the end and assigning through a grid of coordinates."""

import torch

BUG = True


def scatter__src_kernel_impl(x, dim, index, src):
    if index.numel() == 0:
        return x.clone()
    result, index, src = (torch.atleast_1d(each).transpose(dim, -1) for each in (x, index, src))
    result = result.clone(memory_format=torch.contiguous_format)
    target = result
    if BUG and x.dim() > 4:
        target, index, src = (each.flatten(0, -4) for each in (result, index, src))
    grid = torch.meshgrid(*map(torch.arange, index.shape), indexing="ij")
    target[(*grid[:-1], index.long())] = src[grid]
    return torch.empty_like(x).copy_(result.transpose(dim, -1).reshape(x.shape))
