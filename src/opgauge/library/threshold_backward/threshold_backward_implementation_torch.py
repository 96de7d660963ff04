"""The PyTorch reference for ReLU's backward pass. It zeroes the gradient where the input is at most the threshold.

It does so by masking the gradient's bits. On a CPU `torch.where` branches on each element, which is several times
slower, and a product with the mask would turn an infinite gradient into NaN.
"""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def threshold_backward_kernel_impl(grad_output: torch.Tensor, self: torch.Tensor, threshold: float) -> torch.Tensor:
    dtype = torch.result_type(grad_output, self)
    bits = _INTEGERS[dtype.itemsize]
    # PyTorch vectorizes a comparison only if its output has its input's dtype.
    is_off = torch.le(self, threshold, out=torch.empty_like(self, dtype=dtype))
    # True becomes 0, and false becomes -1, which has every bit set.
    mask = is_off.view(bits).sign_().sub_(1)
    return (mask & grad_output.to(dtype).view(bits)).view(dtype)
