"""The PyTorch reference for layer norm. It takes each row's mean, then its variance, and then normalizes."""

from collections.abc import Sequence

from torch import Tensor

from .._common.dtypes import statistics_dtype, widened


def native_layer_norm_kernel_impl(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    source, dims = widened(input).contiguous(), list(range(-len(normalized_shape), 0))
    mean = source.mean(dims, keepdim=True)
    rstd = ((source - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    out = (source - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    saved = statistics_dtype(input, weight, bias)
    return out.to(input.dtype), mean.to(saved), rstd.to(saved)
