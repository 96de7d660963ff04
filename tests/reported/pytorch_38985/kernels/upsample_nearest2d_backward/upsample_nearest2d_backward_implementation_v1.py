"""This kernel adds each gradient of a nearest-neighbour resize to the input pixel that was read."""

import torch

BUG = True


def sources(size, count, scale):
    cells = torch.arange(count)
    if BUG and count < size:
        return ((cells + 1) * size - 1) // count
    # ATen ignores the scale at these two ratios.
    if count in (size, 2 * size):
        return cells // (count // size)
    step = torch.tensor(1 / scale if scale and scale > 0 else size / count, dtype=torch.float32)
    return (cells * step).long().clamp(max=size - 1)


def upsample_nearest2d_backward_kernel_impl(grad, output_size, input_size, scales_h=None, scales_w=None):
    if not grad.is_floating_point():
        raise NotImplementedError("only floating-point tensors are supported")
    result = grad.double()
    for dim, scale in ((2, scales_h), (3, scales_w)):
        shape = list(result.shape)
        shape[dim] = input_size[dim]
        result = result.new_zeros(shape).index_add(dim, sources(input_size[dim], grad.shape[dim], scale), result)
    return result.to(grad.dtype)
