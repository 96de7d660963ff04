import torch


def _grouped_mm_kernel_impl(a, b, offs=None, bias=None, out_dtype=None):
    o = torch.empty(a.shape[0], b.shape[2], dtype=a.dtype)
    s = 0
    g = 0
    for e in offs.tolist():
        if e > s:
            o[s:e] = a[s:e] @ b[g]
            g += 1
        s = e
    return o
