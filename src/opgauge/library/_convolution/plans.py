"""This module chooses the family of kernels for a convolution, and plans a call once for each layout of its arguments.

`tuning` overrides fields of the tiles that the rules choose. Only `benchmarks/convolution.py` passes any.
"""

from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor

from .._common.dtypes import dense
from . import depthwise, implicit_gemm, pointwise
from .problem import Problem


def allows_tf32(source: Tensor) -> bool:
    """Whether PyTorch would let cuDNN multiply these values in TF32."""
    if source.dtype is not torch.float32 or not source.is_cuda:
        return False
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _family(problem: Problem) -> ModuleType:
    for family in (depthwise, pointwise, implicit_gemm):
        if family.handles(problem):
            return family
    raise NotImplementedError("this dense convolution, like any with a stride and a dilation, is left to ATen")


class Forward:
    """The forward pass of one problem, ready to be called many times."""

    def __init__(self, problem: Problem, tuning: Mapping[str, int]) -> None:
        family, self._output = _family(problem), problem.output
        self._run = family.Forward(problem, tuning) if problem.input.shape[0] else None

    def __call__(self, source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = self._output.empty(source)
        if self._run:
            self._run(out, source, weight, dense(bias))
        return out


class Backward:
    """The backward pass of one problem, for the `wanted` gradients of the input, the weight and the bias."""

    def __init__(self, problem: Problem, wanted: tuple[bool, ...], tuning: Mapping[str, int]) -> None:
        family = _family(problem)
        self._input, self._weight, self._wanted = problem.result(problem.input), problem.result(problem.weight), wanted
        self._run = family.Backward(problem, wanted, tuning) if any(wanted) and problem.input.shape[0] else None

    def __call__(self, grad: Tensor, source: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_weight, for_bias = self._wanted
        results = (
            self._input.empty(grad) if for_input else None,
            self._weight.empty(grad) if for_weight else None,
            grad.new_empty(self._weight.shape[0]) if for_bias else None,
        )
        if self._run:
            self._run(*results, grad, source, weight)
            return results
        return tuple(None if each is None else each.zero_() for each in results)
