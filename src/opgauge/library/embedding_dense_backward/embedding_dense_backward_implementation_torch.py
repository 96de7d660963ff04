"""The PyTorch reference for an embedding's gradient. It sums the gradient's rows for each distinct index.

Unlike ATen on a CPU, it adds half-precision gradients in float32.
"""

import torch


def embedding_dense_backward_kernel_impl(
    grad_output: torch.Tensor,
    indices: torch.Tensor,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> torch.Tensor:
    width, wide = grad_output.shape[-1], torch.promote_types(grad_output.dtype, torch.float32)
    rows, slots, counts = indices.reshape(-1).long().unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(rows), width, dtype=wide, device=grad_output.device)
    sums.index_add_(0, slots, grad_output.reshape(len(slots), width).to(wide))
    if scale_grad_by_freq:
        sums /= counts[:, None]
    sums[rows == padding_idx] = 0
    out = torch.zeros(num_weights, width, dtype=grad_output.dtype, device=grad_output.device)
    return out.index_copy_(0, rows, sums.to(out.dtype))
