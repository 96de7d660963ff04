"""Batch norm's backward pass in training, under the name that eager models call on a GPU."""

from torch import Tensor

from opgauge.library._batch_norm import batch_norm_backward


def cudnn_batch_norm_backward_kernel_impl(
    input: Tensor, grad_output: Tensor, weight: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_var: Tensor | None, epsilon: float, reserveSpace: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """In spite of its name, `save_var` holds one over the deviation."""
    return batch_norm_backward(grad_output, input, weight, save_mean, save_var, True, epsilon, (True, True, True))
