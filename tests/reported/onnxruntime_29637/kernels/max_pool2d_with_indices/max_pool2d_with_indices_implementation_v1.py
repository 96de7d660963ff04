"""This kernel does max pooling by keeping the best value and its index over the taps of each window."""

import itertools

import torch

BUG = True


def pair(values):
    return [values] * 2 if isinstance(values, int) else (list(values) * 2)[:2]


def taps(size, kernel, stride, pad, dilation, ceil_mode):
    """Gives, for each tap along one axis, its position in every window and whether that position counts."""
    span = (kernel - 1) * dilation + 1
    count = (size + 2 * pad - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + pad:
        count -= 1
    starts = torch.arange(count) * stride - pad
    positions = starts + torch.arange(kernel)[:, None] * dilation
    ends = (starts + span).clamp(max=size)
    if not ((positions >= 0) & (positions < ends)).any(0).all():
        raise NotImplementedError("a window that lies wholly in the padding is not supported")
    if BUG:
        positions = positions - starts.clamp(max=0)
    return list(zip(positions.clamp(0, size - 1), (positions >= 0) & (positions < ends), strict=True))


def max_pool2d_with_indices_kernel_impl(x, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False):
    settings = zip(x.shape[-2:], *map(pair, (kernel_size, stride or kernel_size, padding, dilation)), strict=True)
    row_taps, column_taps = (taps(*each, ceil_mode) for each in settings)
    best = x.new_zeros(*x.shape[:-2], len(row_taps[0][0]), len(column_taps[0][0]))
    indices = torch.full(best.shape, -1)
    for (rows, rows_count), (columns, columns_count) in itertools.product(row_taps, column_taps):
        values = x[..., rows[:, None], columns]
        better = rows_count[:, None] & columns_count & ((indices < 0) | (values > best) | values.isnan())
        best = torch.where(better, values, best)
        indices = torch.where(better, rows[:, None] * x.shape[-1] + columns, indices)
    return best, indices
