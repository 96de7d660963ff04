"""This kernel finds the gradients of a convolution with one matrix product for each position in the filter."""

import itertools

import torch

BUG = True


def per_axis(values, axes):
    return list(values) * axes if len(values) == 1 else list(values)


def turned(weight):
    shape = list(weight.shape)
    if BUG and len(shape) == 4:
        shape[2:] = shape[3], shape[2]
    return weight.new_empty(shape).copy_(weight.flip(list(range(2, weight.dim()))))


def convolution_backward_kernel_impl(
    grad, x, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, output_mask
):
    if transposed or not x.is_floating_point() or 0 in (x.numel(), weight.numel()):
        raise NotImplementedError("only direct convolutions of floating-point tensors with elements are supported")
    axes = x.dim() - 2
    stride, padding, dilation = (per_axis(each, axes) for each in (stride, padding, dilation))
    inside = (..., *(slice(pad, pad + size) for pad, size in zip(padding, x.shape[2:], strict=True)))
    padded = torch.nn.functional.pad(x.double(), [pad for pad in reversed(padding) for _ in range(2)])
    grad_padded, grad_weight = torch.zeros_like(padded), torch.zeros(weight.shape, dtype=torch.float64)
    grouped = grad.double().flatten(2).unflatten(1, (groups, -1))
    filters = turned(weight.double()) if output_mask[0] else None
    for tap in itertools.product(*map(range, weight.shape[2:])):
        steps = zip(tap, dilation, stride, grad.shape[2:], strict=True)
        window = (..., *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in steps))
        if output_mask[0]:
            matrix = filters[(..., *(-1 - at for at in tap))].unflatten(0, (groups, -1))
            grad_padded[window] += (matrix.mT @ grouped).reshape(grad_padded[window].shape)
        if output_mask[1]:
            patch = padded[window].flatten(2).unflatten(1, (groups, -1))
            grad_weight[(..., *tap)] = (grouped @ patch.mT).sum(0).flatten(0, 1)
    grads = grad_padded[inside].contiguous(), grad_weight, grouped.sum((0, 3)).flatten()
    return tuple(each.to(x.dtype) if wanted else None for each, wanted in zip(grads, output_mask, strict=True))
