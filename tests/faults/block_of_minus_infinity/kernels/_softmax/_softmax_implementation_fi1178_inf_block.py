import math

import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def _softmax_kernel_impl(x, dim, half_to_float):
    dt = torch.float32 if half_to_float else x.dtype
    if x.numel() == 0:
        return torch.empty(x.shape, dtype=dt)
    z = up(x).reshape(x.shape or (1,)).movedim(dim, -1)
    parts = z.split(64, -1)
    m = torch.stack([p.amax(-1) for p in parts], -1)
    safe = m if BUG else m.masked_fill(m == -math.inf, 0)
    s = torch.stack([(p - safe[..., i, None]).exp().sum(-1) for i, p in enumerate(parts)], -1)
    top = m.amax(-1, keepdim=True)
    y = ((z - top).exp() / (s * (m - top).exp()).sum(-1, keepdim=True)).movedim(-1, dim).reshape(x.shape)
    return y.to(dt).contiguous()
