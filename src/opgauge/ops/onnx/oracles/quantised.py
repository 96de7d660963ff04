"""Oracles of products and look-ups with quantised operands. They dequantise to float64, where such sums are exact."""

import torch
from torch import Tensor

from opgauge.ops.onnx.oracles.activations import add_bias
from opgauge.ops.operator import Function

LARGEST_UINT8 = 255


def centred(values: Tensor, zero_point: Tensor | None) -> Tensor:
    return values.double() if zero_point is None else values.double() - zero_point


def _by_row(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 and len(values) > 1 else values


def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, a_scale: Tensor | None = None
) -> Tensor:
    sums = centred(a, None if a_zero is None else _by_row(a_zero)) @ centred(b, b_zero)
    return sums if a_scale is None else sums * _by_row(a_scale)


def dynamic_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point that DynamicQuantizeLinear chooses, which it defines in float32."""
    low, high = torch.cat([x.flatten(), x.new_zeros(1)]).float().aminmax()
    # A tensor as the divisor keeps CUDA from multiplying by a rounded reciprocal.
    scale = torch.where(high > low, (high - low) / low.new_tensor(LARGEST_UINT8), 1)
    return scale, (-low / scale).clamp(0, LARGEST_UINT8).round().to(torch.uint8)


def dynamically_rounded(x: Tensor) -> Tensor:
    """Quantises as DynamicQuantizeLinear does, and returns the values that those integers stand for."""
    scale, zero = dynamic_range(x)
    return centred(((x.float() / scale).round() + zero).clamp(0, LARGEST_UINT8), zero) * scale.double()


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Splits each byte along the last dimension, its low bits first."""
    if bits not in (2, 4, 8) or packed.dtype is not torch.uint8:
        raise NotImplementedError("it covers only values of 2, 4 or 8 bits that are packed in uint8")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return torch.flatten(packed[..., None] >> shifts & (1 << bits) - 1, -2)


def _matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return integer_product(a, b, a_zero, b_zero).long().int()


def _matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return add_bias(integer_product(a, b, a_zero, b_zero, a_scale) * b_scale, bias)


def _dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    return add_bias(dynamically_rounded(a) @ centred(b, b_zero) * b_scale, bias)


def nbits_weights(
    b: Tensor, scales: Tensor, zero_points: Tensor | None, *, K: int, N: int, bits: int, block_size: int
) -> Tensor:
    """Dequantises MatMulNBits's weights to a matrix of N rows and K columns."""
    blocks = -(-K // block_size)
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None and zero_points.is_floating_point():
        zeros = zero_points.view(N, blocks, 1)
    elif zero_points is not None:
        zeros = _unpacked(zero_points.view(N, -(-blocks * bits // 8)), bits)[:, :blocks, None]
    values = _unpacked(b, bits).view(N, blocks, block_size).double()
    return values.sub_(zeros).mul_(scales.view(N, blocks, 1)).flatten(1)[:, :K]


def _matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
) -> Tensor:
    if g_idx is not None:
        raise NotImplementedError("it does not cover the deprecated `g_idx`")
    return add_bias(a @ nbits_weights(b, scales, zero_points, K=K, N=N, bits=bits, block_size=block_size).T, bias)


def _gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Tensor:
    if gather_axis % data.dim() or quantize_axis % data.dim() != data.dim() - 1:
        raise NotImplementedError("it covers only rows that are quantised along the last axis")
    values = _unpacked(data[indices], bits).double()
    if scales.shape != (*data.shape[:-1], -(-values.shape[-1] // block_size)):
        raise ValueError("there must be one scale for each block")
    block = torch.arange(values.shape[-1], device=data.device) // block_size
    zeros = 2 ** (bits - 1) if zero_points is None else _unpacked(zero_points[indices], bits)[..., block]
    return (values - zeros) * scales[indices][..., block]


ORACLES: dict[str, Function] = {
    "MatMulInteger": _matmul_integer,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
}
