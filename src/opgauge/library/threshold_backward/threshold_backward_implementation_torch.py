"""The PyTorch reference for ReLU's backward pass. It zeroes the gradient where the input is at most the threshold."""

import torch


def threshold_backward_kernel_impl(grad_output: torch.Tensor, self: torch.Tensor, threshold: float) -> torch.Tensor:
    return torch.where(self <= threshold, 0, grad_output).to(torch.result_type(grad_output, self))
