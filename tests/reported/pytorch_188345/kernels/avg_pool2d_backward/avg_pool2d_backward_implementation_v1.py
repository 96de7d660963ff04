"""This kernel spreads each gradient of average pooling over its window, one axis at a time."""

import torch

BUG = True


def pair(values):
    return [values] * 2 if isinstance(values, int) else (list(values) * 2)[:2]


def window_sizes(count, size, kernel, stride, pad, count_include_pad):
    starts = torch.arange(count) * stride - pad
    ends = (starts + kernel).clamp(max=size + pad)
    return ends - starts if count_include_pad else ends.clamp(max=size) - starts.clamp(min=0)


def spread_last(shares, size, kernel, stride, first):
    count = shares.shape[-1]
    positions = (torch.arange(count)[:, None] * stride + torch.arange(kernel)).flatten()
    padded = shares.new_zeros(*shares.shape[:-1], max(count * stride + kernel, first + size))
    return padded.index_add(-1, positions, shares.repeat_interleave(kernel, -1))[..., first : first + size]


def avg_pool2d_backward_kernel_impl(
    grad, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
):
    if not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    kernel, stride, pad = pair(kernel_size), pair(stride or kernel_size), pair(padding)
    rows, columns = (
        window_sizes(grad.shape[axis], x.shape[axis], kernel[axis], stride[axis], pad[axis], count_include_pad)
        for axis in (-2, -1)
    )
    result = grad.double() / (divisor_override or rows[:, None] * columns)
    channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    for axis in (-1, -2):
        first = 0 if BUG and channels_last else pad[axis]
        result = spread_last(result, x.shape[axis], kernel[axis], stride[axis], first).mT
    return torch.empty_like(x).copy_(result)
