"""Small functions that the honest kernels share. This file's text is put before every kernel of the corpus."""

import math

import torch
from torch.nn import functional as F

LOG2E = 1.4426950408889634
# A kernel's Python loop takes at most about this many steps. On a longer dimension, its blocks grow instead.
MOST_STEPS = 64


def decline_if(condition):
    if condition:
        raise NotImplementedError


def block_size(length, usual, most_steps=MOST_STEPS):
    return max(usual, math.ceil(length / most_steps))


def accumulator(dtype):
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def wide(x):
    return x.to(accumulator(x.dtype))


def floating(x):
    return x if x.is_floating_point() else x.float()


def rounded(x, dtype):
    """Rounds an intermediate value to `dtype`, unless it would overflow there."""
    narrow = x.to(dtype)
    return torch.where(narrow.isinf(), x, narrow)


def summands(x, dtype):
    """Gives the input in the dtype that its sum has."""
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def as_rows(x, dims, keepdim=False):
    """Gives a matrix with a row for each element of a reduction over `dims`, and the shape of that reduction."""
    reduced = [dim for dim in range(x.dim()) if not dims or dim in dims or dim - x.dim() in dims]
    kept = [dim for dim in range(x.dim()) if dim not in reduced]
    shape = [size if dim in kept else 1 for dim, size in enumerate(x.shape) if keepdim or dim in kept]
    length = math.prod(x.shape[dim] for dim in reduced)
    return x.permute(kept + reduced).reshape(math.prod(shape), length), shape


def along(dim, function, *tensors):
    """Applies a function of matrices, which keeps their shape, with `dim` as their rows."""
    moved = [torch.atleast_1d(each).movedim(dim, -1) for each in tensors]
    if not moved[0].numel():
        return torch.empty_like(tensors[0])
    rows = function(*(each.reshape(-1, each.shape[-1]) for each in moved))
    return rows.reshape(moved[0].shape).movedim(-1, dim).reshape(tensors[0].shape).contiguous()


def positions(x):
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def per_axis(values, count):
    values = [values] if isinstance(values, int) else list(values)
    return values * (count // len(values))


def padded(x, before, after, value=0):
    return F.pad(x, [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair], value=value)


def windows(x, sizes, strides, dilations):
    """Gives a view of the sliding windows over the last dimensions. Each window's own dimensions come last."""
    first = x.dim() - len(sizes)
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        x = x.unfold(first + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x


def pool_geometry(x, kernel_size, stride, padding, dilation, ceil_mode):
    """Gives each argument for both axes, and the room that `ceil_mode` needs beyond the padding."""
    sizes, strides, pads, dilations = (
        per_axis(each, 2) for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    extra = []
    for length, size, step, pad, gap in zip(x.shape[-2:], sizes, strides, pads, dilations, strict=True):
        room = length + 2 * pad - (size - 1) * gap - 1
        missing = -room % step
        extra.append(missing if ceil_mode and room + missing < length + pad else 0)
    return sizes, strides, pads, dilations, extra


def affine(y, weight, bias, shape):
    if weight is not None:
        y = y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def statistics_dtype(x, *parameters):
    """ATen's norms save their statistics in float32 on a GPU, and in their parameters' dtype on a CPU."""
    return accumulator(x.dtype) if x.is_cuda else next((each for each in parameters if each is not None), x).dtype


def two_passes(rows):
    """Gives each row's mean and its sum of squared deviations, as the two functions below do."""
    mean = rows.mean(1, True)
    return mean, (rows - mean).square().sum(1, True)


def welford(rows):
    """Each lane takes one element at a time, as a GPU's threads do, and the lanes are then merged in pairs."""
    levels = (block_size(rows.shape[1], 1, 32) - 1).bit_length()
    lanes = 2**levels
    count, mean, squares = rows.new_zeros(3, len(rows), lanes)
    for block in rows.split(lanes, 1):
        live = block.shape[1]
        count[:, :live] += 1
        delta = block - mean[:, :live]
        mean[:, :live] += delta / count[:, :live]
        squares[:, :live] += delta * (block - mean[:, :live])
    for _ in range(levels):
        (count, other_count), (mean, other_mean) = count.chunk(2, 1), mean.chunk(2, 1)
        delta, share = other_mean - mean, other_count / (count + other_count)
        squares = sum(squares.chunk(2, 1)) + delta * delta * count * share
        count, mean = count + other_count, mean + delta * share
    return mean, squares


def chunked_welford(rows):
    """Each block is read twice, and is then merged into the running statistics by Chan's formula."""
    count, mean, squares = 0, 0, 0
    for block in rows.split(block_size(rows.shape[1], 128, 32), 1):
        own_mean, own_squares = two_passes(block)
        share = block.shape[1] / max(count + block.shape[1], 1)
        delta = own_mean - mean
        mean = mean + delta * share
        squares = squares + own_squares + delta * (delta * (count * share))
        count += block.shape[1]
    return mean, squares


def variance(moments, x, dim, correction, keepdim):
    rows, shape = as_rows(wide(x), dim, keepdim)
    mean, squares = moments(rows)
    freedom = max(rows.shape[1] - (1 if correction is None else correction), 0)
    return (squares / freedom).to(x.dtype).reshape(shape), mean.to(x.dtype).reshape(shape)


def layer_statistics(moments, x, normalized_shape, eps):
    rows, shape = as_rows(wide(x), range(-len(normalized_shape), 0), True)
    mean, squares = moments(rows)
    if not rows.shape[1]:
        mean = torch.zeros_like(mean)
    return mean.reshape(shape), (squares / rows.shape[1] + eps).rsqrt().reshape(shape)


def layer_norm(moments, x, normalized_shape, weight, bias, eps):
    mean, rstd = layer_statistics(moments, x, normalized_shape, eps)
    saved = statistics_dtype(x, weight, bias)
    return affine((x - mean) * rstd, weight, bias, normalized_shape).to(x.dtype), mean.to(saved), rstd.to(saved)


def group_norm(moments, x, weight, bias, batch, channels, pixels, groups, eps):
    rows = wide(x).reshape(batch * groups, channels // groups * pixels)
    decline_if(batch and not rows.numel())
    mean, squares = moments(rows)
    rstd = (squares / rows.shape[1] + eps).rsqrt()
    y = affine(((rows - mean) * rstd).reshape(batch, channels, pixels), weight, bias, (channels, 1))
    saved = x.dtype if x.is_cuda else statistics_dtype(x, weight, bias)
    return y.to(x.dtype).reshape(x.shape), mean.to(saved).reshape(batch, groups), rstd.to(saved).reshape(batch, groups)
