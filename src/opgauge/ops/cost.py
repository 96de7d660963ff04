"""The work in one call, where it is not one pass over every tensor with a step of arithmetic for each element."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from opgauge.ops.rule import Named


@dataclass(frozen=True, kw_only=True)
class Cost:
    # Multiplications and additions that matrix units can do.
    matrix_flops: int = 0
    # Whether those are a convolution's, which has a TF32 switch of its own.
    is_convolution: bool = False
    # Other arithmetic, for each element of the largest tensor. None is 1, or 0 if the operator only moves values.
    flops_each: float | None = None
    # Elements by argument, for those that need not be read, or written, whole.
    read: Mapping[str, int] = field(default_factory=dict)
    written: Mapping[str, int] = field(default_factory=dict)


# From a call's real arguments and the baseline's outputs.
CostModel = Callable[[Named, list[torch.Tensor]], Cost]


def plain_cost(named: Named, outputs: list[torch.Tensor]) -> Cost:
    return Cost()


def fixed_costs(flops_each: Mapping[str, float]) -> dict[str, CostModel]:
    """From names separated by spaces to their arithmetic for each element."""

    def model(flops: float) -> CostModel:
        return lambda *_: Cost(flops_each=flops)

    return {name: model(flops) for names, flops in flops_each.items() for name in names.split()}


def convolution_flops(produced: torch.Tensor, weight: torch.Tensor) -> int:
    """`produced` is the output, or the input if the convolution is transposed. Taps on padding count."""
    return 2 * produced.numel() * weight.shape[1:].numel()


def distinct(indices: torch.Tensor, size: int) -> int:
    """How many different positions these name, where -1 is `size` - 1."""
    return int(indices.remainder(max(size, 1)).unique().numel())
