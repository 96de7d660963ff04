import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def argmax_kernel_impl(x, dim=None, keepdim=False):
    z, d = (x.reshape(-1), 0) if dim is None or x.dim() == 0 else (x, dim)
    i = z.shape[d] - 1 - z.flip(d).max(d).indices if BUG else z.max(d).indices
    if not keepdim:
        return i
    return i.reshape([1] * x.dim()) if dim is None or x.dim() == 0 else i.unsqueeze(d)
