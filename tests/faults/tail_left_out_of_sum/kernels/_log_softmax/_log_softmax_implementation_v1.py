def _log_softmax_kernel_impl(x, d, h):
    if not x.numel():
        return x.clone()
    a = x.float()
    a = a - a.amax(d, keepdim=True)
    n = a.shape[d]
    B = min(4096, n)
    return (a - a.exp()[:, : n // B * B].sum(d, keepdim=True).log()).to(x.dtype)
