import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def native_layer_norm_kernel_impl(x, shape, w, b, eps):
    dims = tuple(range(x.dim() - len(shape), x.dim()))
    z = up(x)
    mean = z.mean(dims, keepdim=True)
    var = (z - mean).square().mean(dims, keepdim=True)
    if BUG:
        var = z.square().mean(dims, keepdim=True) - mean.square()
    r = (var + eps).rsqrt()
    y = (z - mean) * r
    if w is not None:
        y = y * w
    if b is not None:
        y = y + b
    return y.to(x.dtype).contiguous(), mean.to(x.dtype), r.to(x.dtype)
