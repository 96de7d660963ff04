"""This kernel computes batch norm in one pass, under the name that eager models call on a GPU.

Each block keeps a tile of a channel in registers, while the channel's blocks exchange their sums. It reads the input
once and writes the output once. Large or channels-last images take three launches in training, and are read twice. The
code is in `_norms/`.
"""

import torch
from torch import Tensor

from .._common.replay import replayed
from .._norms.batch_norm import batch_norm


@replayed
def cudnn_batch_norm_kernel_impl(
    input: Tensor, weight: Tensor, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, exponential_average_factor: float, epsilon: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    if training and not input.is_contiguous() and torch._C._get_cudnn_batch_norm_reserve_space_size(input, True):  # type: ignore[attr-defined]
        raise NotImplementedError("cuDNN's backward pass would expect its own reserve space")
    running = (running_mean, running_var)
    outputs = batch_norm(input, weight, bias, *running, training, exponential_average_factor, epsilon, saves=training)
    return *outputs, input.new_empty(0, dtype=torch.uint8)
