"""This is batch norm in training with the residual and the activation that follow it, for autograd.

The kernels are in `channels_last.py`. It saves its input, but neither the norm nor the output. An image in any
other layout is copied to channels-last and back, which costs more than the fusion saves.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.dtypes import dense
from .._common.gradients import needs_backward
from .._common.memory_format import CHANNELS_LAST
from .._common.replay import replayed
from .batch_norm import check_shapes, write_back
from .channels_last import RELU, SILU, differentiate, is_dense_channels_last, normalise


def _packed(image: Tensor) -> Tensor:
    """Copies an image only if it is not dense and channels-last already."""
    return image if is_dense_channels_last(image) else image.movedim(1, -1).contiguous().movedim(-1, 1)


@replayed
def _forward(
    source: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, activation: int, keeps_signs: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Returns the output, its signs, the mean and the inverse standard deviation."""
    out, mean = torch.empty_like(source), source.new_empty(source.shape[1], dtype=torch.float32)
    invstd, running = torch.empty_like(mean), (dense(running_mean), dense(running_var))
    vectors = (dense(weight), dense(bias), *running, mean, invstd)
    signs = normalise(out, source, vectors, momentum, eps, activation, residual, keeps_signs=keeps_signs)
    write_back((running_mean, running_var), running)
    return out, signs, mean, invstd


@replayed
def _backward(
    grad: Tensor, saved: tuple[Any, ...], activation: int, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Returns the wanted gradients of the input, the weight and the bias, and the residual's unless that is `grad`."""
    source, residual, signs, mean, invstd, weight, bias = saved
    out = torch.empty_like(source) if wanted[0] else None
    for_weight = weight.new_empty(weight.shape) if wanted[2] else None
    for_bias = bias.new_empty(bias.shape) if wanted[3] else None
    vectors = (mean, invstd, dense(weight), dense(bias))
    for_residual = differentiate(out, for_weight, for_bias, grad, source, vectors, activation, residual, signs)
    return out, for_weight, for_bias, None if for_residual is grad else for_residual


class _FusedBatchNorm(torch.autograd.Function):
    """Its images must be dense and channels-last. It writes to the running statistics, as ATen's batch norm does."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float, activation: int,
        keeps_signs: bool,
    ) -> Tensor:  # fmt: skip
        out, signs, mean, invstd = _forward(
            source, residual, weight, bias, running_mean, running_var, momentum, eps, activation, keeps_signs
        )
        ctx.save_for_backward(source, residual if activation == SILU.value else None, signs, mean, invstd, weight, bias)
        ctx.activation = activation
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, wanted = _packed(grad), ctx.needs_input_grad[:4]
        out, for_weight, for_bias, for_residual = _backward(grad, ctx.saved_tensors, ctx.activation, wanted)
        for_residual = grad if for_residual is None else for_residual
        return out, for_residual if wanted[1] else None, for_weight, for_bias, *[None] * 6


def fused_batch_norm(
    source: Tensor, residual: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float, activation: int,
) -> Tensor:  # fmt: skip
    """Returns `activation(batch_norm(source) + residual)`."""
    check_shapes([source] if residual is None else [source, residual], [weight, bias, running_mean, running_var])
    if residual is not None and residual.dtype is not source.dtype:
        raise NotImplementedError(f"the image is {source.dtype}, but the residual is {residual.dtype}")
    if source.numel() <= source.shape[1] or (running_mean is None) != (running_var is None):
        raise NotImplementedError("needs two values of each channel, and both running statistics or neither")
    if any(each is not None and each.stride(0) == 0 for each in (running_mean, running_var)):
        raise NotImplementedError("a broadcast running statistic cannot be updated")
    keeps_signs = residual is not None and activation == RELU.value and needs_backward(source, residual, weight, bias)
    out: Tensor = _FusedBatchNorm.apply(  # type: ignore[no-untyped-call]
        _packed(source), None if residual is None else _packed(residual), weight, bias, running_mean, running_var,
        float(momentum), float(eps), activation, keeps_signs,
    )  # fmt: skip
    return out if source.dim() in CHANNELS_LAST and source.stride(1) == 1 else out.contiguous()
