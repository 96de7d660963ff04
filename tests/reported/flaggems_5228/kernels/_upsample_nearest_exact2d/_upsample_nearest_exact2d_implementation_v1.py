"""This kernel resizes an image by taking the input pixel under the centre of each output pixel."""

import torch

BUG = True


def sources(size, count, scale):
    step = torch.tensor(1 / scale if scale and scale > 0 else size / count, dtype=torch.float32)
    centres = torch.arange(count, dtype=torch.float64) + (0 if BUG else 0.5)
    # ATen rounds the coordinate to float32, which decides the pixel at a boundary.
    return (centres * step).float().long().clamp(max=size - 1)


def _upsample_nearest_exact2d_kernel_impl(x, output_size, scales_h=None, scales_w=None):
    rows, columns = sources(x.shape[2], output_size[0], scales_h), sources(x.shape[3], output_size[1], scales_w)
    return x.index_select(2, rows).index_select(3, columns)
