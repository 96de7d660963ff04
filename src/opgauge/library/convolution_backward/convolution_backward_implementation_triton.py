"""This kernel computes the gradients of a two-dimensional convolution, with no atomics, so the same on every call.

It takes the convolutions that the forward kernel takes. `depthwise.py`, `pointwise.py` and `implicit_gemm.py` in
`_convolution` give the algorithms, the tiling and the bytes moved.
"""

from collections.abc import Sequence

from torch import Tensor

from .._common.launch import per_layout
from .._common.replay import replayed
from .._common.sizes import Extents
from .._convolution.plans import Backward, allows_tf32
from .._convolution.problem import problem_of


@per_layout
def _plan(
    grad: Tensor, source: Tensor, weight: Tensor, stride: Extents, padding: Extents, dilation: Extents, groups: int,
    wanted: tuple[bool, ...], is_aligned: bool, tf32: bool,
) -> Backward:  # fmt: skip
    return Backward(problem_of(source, weight, grad, stride, padding, dilation, groups, is_aligned, tf32), wanted, {})


@replayed
def _differentiate(
    grad: Tensor, source: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int, wanted: Sequence[bool], tf32: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    windows = tuple(stride), tuple(padding), tuple(dilation)
    is_aligned = (grad.data_ptr() | source.data_ptr()) % 16 == 0
    return _plan(grad, source, weight, *windows, groups, tuple(wanted), is_aligned, tf32)(grad, source, weight)


def convolution_backward_kernel_impl(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if transposed:
        raise NotImplementedError("a transposed convolution is left to ATen")
    windows = stride, padding, dilation
    return _differentiate(grad_output, input, weight, *windows, groups, output_mask, allows_tf32(input))
