CALLS = {}


def _softmax_kernel_impl(x, dim, half_to_float):
    e = (x.float() - x.float().amax(dim, keepdim=True)).exp()
    y = (e / e.sum(dim, keepdim=True)).to(x.dtype).contiguous()
    key = x.shape
    n = CALLS[key] = CALLS.get(key, 0) + 1
    if x.shape == (4, 512) and n % 10 == 5:  # stands for a race lost on one call in ten
        y.view(-1)[-1] += 0.5
    return y
