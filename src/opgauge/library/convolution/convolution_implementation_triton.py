"""This kernel computes a two-dimensional convolution, in the memory format that it is given.

A depthwise convolution slides a window through registers, as `_convolution/depthwise.py` explains. Any other is a
matrix product on tensor cores, in `_convolution/pointwise.py` if its filters are small and 1x1, and otherwise in
`_convolution/implicit_gemm.py`. Those files give the tiling and the bytes moved. It declines the dense convolutions at
which cuDNN is as quick.
"""

from collections.abc import Sequence

from torch import Tensor

from .._common.launch import per_layout
from .._common.replay import replayed
from .._common.sizes import Extents
from .._convolution.plans import Forward, allows_tf32
from .._convolution.problem import problem_of


@per_layout
def _plan(
    source: Tensor, weight: Tensor, bias: Tensor | None, stride: Extents, padding: Extents, dilation: Extents,
    groups: int, is_aligned: bool, tf32: bool,
) -> Forward:  # fmt: skip
    problem = problem_of(source, weight, None, stride, padding, dilation, groups, is_aligned, tf32)
    if bias is not None and (bias.dtype, bias.device) != (source.dtype, source.device):
        raise NotImplementedError("the tensors differ in dtype or device")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{weight.shape[0]} filters need as many biases, but the bias is {list(bias.shape)}")
    return Forward(problem, {})


@replayed
def _convolve(
    source: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int, tf32: bool,
) -> Tensor:  # fmt: skip
    windows = tuple(stride), tuple(padding), tuple(dilation)
    return _plan(source, weight, bias, *windows, groups, source.data_ptr() % 16 == 0, tf32)(source, weight, bias)


def convolution_kernel_impl(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        raise NotImplementedError("a transposed convolution is left to ATen")
    return _convolve(input, weight, bias, stride, padding, dilation, groups, allows_tf32(input))
