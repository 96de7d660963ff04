"""This kernel places a slice's gradient among zeros, in one pass where ATen fills and then copies.

`_padding/placement.py` gives the algorithm and the bytes moved.
"""

from collections.abc import Sequence

from torch import Tensor

from .._common.launch import Launch, per_layout
from .._common.replay import replayed
from .._padding.placement import WORD_BYTES, Dim, placement


@per_layout
def _plan(out: Tensor, grad: Tensor, dim: int, start: int, end: int, step: int, is_aligned: bool) -> Launch | None:
    if step < 1:
        raise RuntimeError("a slice's step must be positive")
    if not -out.dim() <= dim < out.dim():
        raise IndexError(f"a tensor of {out.dim()} dimensions has no dimension {dim}")
    slices = [range(size) for size in out.shape]
    slices[dim] = slices[dim][start:end:step]
    # ATen copies the gradient into the slice, and so broadcasts it.
    strides = grad.expand([len(each) for each in slices]).stride()
    dims = [
        Dim(size, len(taken), taken.start, taken.step if len(taken) > 1 else 1, stride)
        for size, taken, stride in zip(out.shape, slices, strides, strict=True)
    ]
    return placement(out, grad, dims, 0, is_aligned) if out.numel() else None


@replayed
def slice_backward_kernel_impl(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    out = grad_output.new_empty(input_sizes)
    if launch := _plan(out, grad_output, dim, start, end, step, grad_output.data_ptr() % WORD_BYTES == 0):
        launch(out, grad_output)
    return out
