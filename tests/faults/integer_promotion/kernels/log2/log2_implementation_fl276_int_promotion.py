import math

import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def log2_kernel_impl(x):
    y = x.double().log() / math.log(2)
    return y.to(x.dtype if BUG or x.is_floating_point() else torch.float32)
