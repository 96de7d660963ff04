import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def nll_loss_forward_kernel_impl(x, t, w, reduction, ignore):
    keep = t != ignore
    i = t.masked_fill(~keep, 0)
    ws = keep * (1.0 if w is None else up(w)[i])
    v = (-up(x).gather(-1, i[..., None])[..., 0] * ws).masked_fill(~keep, 0)
    if reduction == 0 and x.dim() == 2:
        return v.to(x.dtype), x.new_zeros(())
    total = ws.sum()
    y = v.sum()
    if reduction == 1:
        y = y * (1 / total.item()) if BUG and t.numel() else y / total
    return y.to(x.dtype), total.to(x.dtype)
