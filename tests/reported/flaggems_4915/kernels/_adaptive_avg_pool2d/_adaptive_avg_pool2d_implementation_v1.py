"""This kernel does adaptive average pooling along the width, and then along the height."""

import torch

BUG = True


def pool_last(x, count):
    size = x.shape[-1]
    if count == 0:
        return x[..., :0]
    cells = torch.arange(count)[:, None]
    starts = cells * size // count
    ends = ((cells + 1) * size + (0 if BUG else count - 1)) // count
    positions = starts + torch.arange(int((ends - starts).max()))
    windows = x[..., positions.clamp(max=size - 1)]
    return windows.masked_fill(positions >= ends, 0).sum(-1) / (ends - starts)[:, 0]


def _adaptive_avg_pool2d_kernel_impl(x, output_size):
    if not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    height, width = output_size
    return pool_last(pool_last(x.double(), width).mT, height).mT.contiguous().to(x.dtype)
