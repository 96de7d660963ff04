"""The PyTorch reference for batch norm's backward pass. It gets all three gradients from two sums a channel."""

from collections.abc import Sequence

from torch import Tensor

from .._common.dtypes import widened
from .._common.memory_format import empty_image


def native_batch_norm_backward_kernel_impl(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: Tensor | None, save_invstd: Tensor | None, train: bool, eps: float, output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    if mean is None or spread is None:
        raise RuntimeError("a statistic is missing")
    invstd = widened(spread) if train else (widened(spread) + eps).rsqrt()
    grad, normal = widened(grad_out).movedim(1, -1), (widened(input).movedim(1, -1) - mean) * invstd
    dims, count = list(range(grad.dim() - 1)), grad.shape[:-1].numel()
    for_weight, for_bias = (grad * normal).sum(dims), grad.sum(dims)
    if train:
        grad = grad - (for_bias + normal * for_weight) / count
    for_input = empty_image(input).copy_((grad * invstd * (1 if weight is None else weight)).movedim(-1, 1))
    dtype = (input if weight is None else weight).dtype
    gradients = (for_input, for_weight.to(dtype), for_bias.to(dtype))
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, output_mask, strict=True))
