"""The PyTorch reference for batch norm. It takes each channel's mean, then its variance, and then normalizes."""

from torch import Tensor

from .._common.dtypes import statistics_dtype, widened
from .._common.memory_format import empty_image


def native_batch_norm_kernel_impl(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, training: bool, momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    source = widened(input).movedim(1, -1)
    dims, count = list(range(source.dim() - 1)), source.shape[:-1].numel()
    if training:
        mean = source.mean(dims)
        variance = (source - mean).square().mean(dims)
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.copy_(widened(running).lerp(new, momentum))
    elif running_mean is None or running_var is None:
        raise RuntimeError("outside training it needs the running statistics")
    else:
        mean, variance = widened(running_mean).clone(), widened(running_var)
    invstd = (variance + eps).rsqrt()
    out = (source - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    dtype, saved = statistics_dtype(input, weight, bias, running_mean), slice(None if training or input.is_cuda else 0)
    return empty_image(input).copy_(out.movedim(-1, 1)), mean[saved].to(dtype), invstd[saved].to(dtype)
