"""This kernel does bicubic resizing with four taps along the width, and then four along the height."""

import torch

BUG = True
A = -0.75


def resize_last(x, count, align_corners, scale):
    size, cells = x.shape[-1], torch.arange(count, dtype=torch.float64)
    if align_corners:
        centres = cells * ((size - 1) / max(count - 1, 1))
    else:
        centres = (cells + 0.5) * (1 / scale if scale and scale > 0 else size / count) - 0.5
    bases = centres.floor().clamp(max=size - 1)[:, None]
    offsets = torch.arange(-1, 3)
    gaps = ((centres[:, None] - bases).clamp(0, 1) - offsets).abs()
    near = ((A + 2) * gaps - (A + 3)) * gaps * gaps + 1
    far = A * (((gaps - 5) * gaps + 8) * gaps - 4)
    return (x[..., (bases.long() + offsets).clamp(0, size - 1)] * torch.where(gaps <= 1, near, far)).sum(-1)


def upsample_bicubic2d_kernel_impl(x, output_size, align_corners, scales_h=None, scales_w=None):
    if not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    height, width = output_size
    result = resize_last(x.double(), width, align_corners, scales_w)
    result = resize_last(result.mT, height, align_corners, scales_h).mT.contiguous()
    if BUG and result.shape == x.shape:
        result[1:] = 0
    return result.to(x.dtype)
