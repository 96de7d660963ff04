"""Compares the library's pools and bilinear resizing with ATen on random windows, sizes and layouts.

usage: python tests/window_checks.py cpu|cuda ROUNDS
"""

import random
import sys
from fractions import Fraction

import torch
from fused_checks import kernel_of

from opgauge.library._pooling import columns

aten = torch.ops.aten
draw = random.Random(0)


def image(shape, device):
    """Its few distinct values make ties. It lies among NaNs, which show a read outside it."""
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    around = torch.full([size + 2 for size in shape], torch.nan, device=device).contiguous(memory_format=layout)
    values = torch.tensor([-torch.inf, torch.inf, torch.nan, *[-1, 0, 1, 2, 3] * 40])[torch.randint(203, shape)]
    inner = around[1:-1, 1:-1, 1:-1, 1:-1].copy_(values)
    return inner if draw.random() < 0.5 else inner.contiguous(memory_format=layout)


def agree(name, *arguments):
    on_the_host = [each.cpu().contiguous() if isinstance(each, torch.Tensor) else each for each in arguments]
    expected, found = getattr(aten, name)(*on_the_host), kernel_of(name)(*arguments)
    case = [(each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments]
    options = {"equal_nan": True, "check_device": False, "atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(found, expected, **options, msg=lambda text: f"{name} {case}: {text}")
    return found


def check_pools(shape, device):
    window = [draw.choice([1, 2, 3, 3, 7]) for _ in range(2)]
    stride, dilation = [draw.randint(1, 3) for _ in range(2)], [draw.choice([1, 1, 1, 2]) for _ in range(2)]
    padding, ceil_mode = [draw.randint(0, each // 2) for each in window], draw.random() < 0.5
    sides = [taps * step + draw.randint(0, 12) for taps, step in zip(window, dilation, strict=True)]
    source, settings = image([*shape, *sides], device), (window, stride, padding, dilation, ceil_mode)
    out, indices = agree("max_pool2d_with_indices", source, *settings)
    agree("max_pool2d_with_indices_backward", image(out.shape, device), source, *settings, indices)
    settings = window, stride, padding, ceil_mode, draw.random() < 0.5, None
    out = agree("avg_pool2d", source, *settings)
    agree("avg_pool2d_backward", image(out.shape, device), source, *settings)


def check_resizing(shape, device):
    sides = [draw.randint(1, 20) for _ in range(2)]
    resized = [
        draw.choice([2 * side, draw.choice([each for each in range(1, 3 * side) if each != side])]) for side in sides
    ]
    grad = image([*shape, *resized], device).nan_to_num(4, 5, -5)
    agree("upsample_bilinear2d_backward", grad, resized, [*shape, *sides], draw.random() < 0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    for _ in range(int(sys.argv[2])):
        # Small images then get the bands and the planes of large ones.
        columns.LEAST_BLOCKS_PER_SM = draw.choice([8, Fraction(1, 2**10), Fraction(1, 2**14)])
        shape = draw.choice([(1, 3), (2, 17), (9, 2)])
        check_pools(shape, sys.argv[1])
        check_resizing(shape, sys.argv[1])
