"""This kernel computes batch norm's backward pass in training, under the name that eager models call on a GPU.

Each block keeps a tile of a channel in registers, while the channel's blocks exchange their sums. It reads the gradient
and the input once, and writes the input's gradient once. Large or channels-last images take three launches, and in
training are read twice. The code is in `_norms/`.
"""

from torch import Tensor

from .._common.replay import replayed
from .._norms.batch_norm import batch_norm_backward


@replayed
def cudnn_batch_norm_backward_kernel_impl(
    input: Tensor, grad_output: Tensor, weight: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_var: Tensor | None, epsilon: float, reserveSpace: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """In spite of its name, `save_var` holds the inverse standard deviation."""
    return batch_norm_backward(grad_output, input, weight, save_mean, save_var, True, epsilon, (True, True, True))
