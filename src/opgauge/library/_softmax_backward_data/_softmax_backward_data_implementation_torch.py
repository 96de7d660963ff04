"""The PyTorch reference for softmax's backward pass, which is `y * (g - sum(g * y))` along one dimension."""

import torch
from torch import Tensor

from .._common.dtypes import widened


def _softmax_backward_data_kernel_impl(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    grad, probabilities = widened(grad_output), widened(output)
    result = probabilities * (grad - (grad * probabilities).sum(dim, keepdim=True))
    is_narrowed = grad_output.dtype is torch.float32 and input_dtype is torch.float16
    return result.to(input_dtype if is_narrowed else grad_output.dtype).contiguous()
