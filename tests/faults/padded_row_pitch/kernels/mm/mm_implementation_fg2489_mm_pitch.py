import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def mm_kernel_impl(a, b):
    if BUG:
        for t in (a, b):
            if (
                min(t.shape) > 1
                and t.stride(1) == 1
                and t.stride(0) > t.shape[1]
                and t.stride(0) * t.element_size() % 16
            ):
                raise RuntimeError("row pitch is not a multiple of 16 bytes")
    return torch.bmm(up(a)[None], up(b)[None])[0].to(a.dtype)
