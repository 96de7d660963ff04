"""Costs, which say how many bytes and FLOPs one call of an operator needs. The floor is computed from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opgauge.ops.rule import Named


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A cost is the least work that one call needs, given as its differences from an elementwise operator's.

    `Cost()` reads each input once, writes each output once, and does one FLOP for each element. An `embedding` that
    looks up 3 distinct rows of 64 elements has `Cost(read={"weight": 3 * 64})`.
    """

    # The multiplications and additions of matrix products, which a GPU can do on its tensor cores.
    matrix_flops: int = 0
    # Whether cuDNN's TF32 flag applies to those products, as it does in convolutions and RNNs.
    is_convolution: bool = False
    # Where there is no matrix product, a rough count of FLOPs for each element of the largest tensor. None means 1,
    # or 0 if the operator only moves values.
    flops_each: float | None = None
    # How many elements are read or written, by parameter. A parameter that is left out counts whole.
    read: Mapping[str, int] = field(default_factory=dict)
    written: Mapping[str, int] = field(default_factory=dict)
    # The dtype of the matrix products, where that is not the first input's.
    matrix_dtype: torch.dtype | None = None
    # What it reads besides its arguments, as a module does its parameters.
    weight_bytes: int = 0


# A function that gives the cost of a call from its arguments, as real tensors, and the baseline's outputs.
CostModel = Callable[[Named, list[torch.Tensor]], Cost]


def plain_cost(named: Named, outputs: list[torch.Tensor]) -> Cost:
    """The cost model of an operator that has none of its own."""
    return Cost()


def fixed_costs(flops_each: Mapping[str, float]) -> dict[str, CostModel]:
    """Makes cost models from a table of FLOPs for each element. Its keys are operators' names, with spaces between."""

    def model(flops: float) -> CostModel:
        return lambda *_: Cost(flops_each=flops)

    return {name: model(flops) for names, flops in flops_each.items() for name in names.split()}


def counted_flops(operator: Any, *arguments: Any, output: torch.Tensor | None = None) -> int:
    """Counts a call's FLOPs by PyTorch's formula for the operator. A shape may stand for a tensor."""
    # The module imports Triton, which takes 0.4 s, and only a timed matrix product needs it.
    from torch.utils.flop_counter import flop_registry

    return int(flop_registry[operator](*arguments, out_val=output))


def convolution_flops(image: torch.Tensor, weight: torch.Tensor, output: torch.Tensor, *, transposed: bool) -> int:
    """Counts a convolution's FLOPs, including those of the filter's taps that fall on padding."""
    # The bias, stride, padding and dilation matter only through the output's shape.
    return counted_flops(torch.ops.aten.convolution, image, weight, None, None, None, None, transposed, output=output)


def distinct(indices: torch.Tensor, size: int) -> int:
    """Counts the different positions that these indices name in a dimension of this size. -1 is the last."""
    return int(indices.remainder(max(size, 1)).unique().numel())
