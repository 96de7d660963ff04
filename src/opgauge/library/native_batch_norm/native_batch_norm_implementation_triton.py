"""This kernel computes batch norm in one pass.

Each block keeps a tile of a channel in registers, while the channel's blocks exchange their sums. It reads the input
once and writes the output once. Large or channels-last images take three launches in training, and are read twice. The
code is in `_norms/`.
"""

from torch import Tensor

from .._common.replay import replayed
from .._norms.batch_norm import batch_norm


@replayed
def native_batch_norm_kernel_impl(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    # Outside training, ATen returns the statistics on a GPU only.
    saves = training or input.is_cuda
    return batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, saves=saves)
