"""The PyTorch reference for `embedding`. It selects the rows that the indices name."""

import torch


def embedding_kernel_impl(
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    return weight.index_select(0, indices.reshape(-1)).view(*indices.shape, weight.shape[1])
