"""The PyTorch reference for layer norm's backward pass.

It sums along each row for the input's gradient, and down each column for the weight's and the bias's.
"""

from collections.abc import Sequence

from torch import Tensor

from .._common.dtypes import widened


def native_layer_norm_backward_kernel_impl(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grad, dims = widened(grad_out).contiguous(), list(range(-len(normalized_shape), 0))
    normal = (widened(input).contiguous() - mean) * rstd
    scaled = grad if weight is None else grad * weight
    slope, level = (scaled * normal).mean(dims, keepdim=True), scaled.mean(dims, keepdim=True)
    gradients = (
        (scaled - level - normal * slope) * rstd,
        (grad * normal).sum_to_size(normalized_shape),
        grad.sum_to_size(normalized_shape).clone(),
    )
    return tuple(
        gradient.to(like.dtype) if wanted and like is not None else None
        for gradient, like, wanted in zip(gradients, (input, weight, bias), output_mask, strict=True)
    )
