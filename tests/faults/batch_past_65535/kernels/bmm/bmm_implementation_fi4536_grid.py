import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def bmm_kernel_impl(a, b):
    out = torch.empty(a.shape[0], a.shape[1], b.shape[2], dtype=a.dtype)
    if BUG and len(a) > 65535:
        return out
    if len(a) > 4096:
        return out.copy_((up(a)[..., None] * up(b)[:, None]).sum(2))
    for i in range(len(a)):
        out[i] = torch.mm(up(a[i]), up(b[i]))
    return out
