"""This kernel computes batch norm's backward pass in one pass over the images.

Each block keeps a tile of a channel in registers, while the channel's blocks exchange their sums. It reads the gradient
and the input once, and writes the input's gradient once. Large or channels-last images take three launches, and in
training are read twice. The code is in `_norms/`.
"""

from collections.abc import Sequence

from torch import Tensor

from .._common.replay import replayed
from .._norms.batch_norm import batch_norm_backward


@replayed
def native_batch_norm_backward_kernel_impl(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_invstd: Tensor | None, train: bool, eps: float, output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    return batch_norm_backward(grad_out, input, weight, mean, spread, train, eps, output_mask)
