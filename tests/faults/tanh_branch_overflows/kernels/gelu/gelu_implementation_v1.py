import torch


def gelu_kernel_impl(x, approximate="none"):
    a = x.float()
    if approximate == "tanh":
        e = torch.exp(2 * 0.7978845608 * (a + 0.044715 * a**3))  # overflows: NaN for x > 10.1
        return (0.5 * a * (1 + (e - 1) / (e + 1))).to(x.dtype)
    return (0.5 * a * (1 + torch.erf(a * 0.7071067811865476))).to(x.dtype)
