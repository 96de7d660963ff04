"""This kernel does group normalization. It loads the channels of each group as one block, padded to a power of two."""

import torch

BUG = True


def native_group_norm_kernel_impl(x, weight, bias, batch, channels, pixels, groups, eps):
    if not x.is_floating_point() or x.numel() == 0:
        raise NotImplementedError("only floating-point tensors with elements are supported")
    saved_dtype = next(each.dtype for each in (weight, bias, x) if each is not None)
    wide, size = x.double().reshape(batch, channels, pixels), channels // groups
    lanes = torch.arange(1 << (size - 1).bit_length())
    loaded = torch.arange(groups)[:, None] * size + lanes
    padding = (loaded >= channels if BUG else lanes >= size)[..., None]
    blocks = wide[:, loaded.clamp(max=channels - 1)]
    mean = blocks.masked_fill(padding, 0).sum((2, 3), keepdim=True) / (size * pixels)
    variance = (blocks - mean).masked_fill(padding, 0).square().sum((2, 3), keepdim=True) / (size * pixels)
    rstd = (variance + eps).rsqrt()
    result = ((blocks[:, :, :size] - mean) * rstd).flatten(1, 2)
    if weight is not None:
        result = result * weight.double().reshape(channels, 1)
    if bias is not None:
        result = result + bias.double().reshape(channels, 1)
    saved = (each.reshape(batch, groups).to(saved_dtype) for each in (mean, rstd))
    return torch.empty_like(x).copy_(result.reshape(x.shape)), *saved
