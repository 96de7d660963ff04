"""Gemma's RMS norm, which scales by one plus its weight and rounds only at the end."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * (1.0 + weight.float())).to(x.dtype)


# Nothing is scratch. The norm's output is added to the residual, which therefore shares its gradient.
CASES = merged(
    ((3, 7, 96), True),
    (
        (((s.batch, s.length, s.model.width), s.trains), s.name, 4 * s.model.layers + 1)
        for s in STEPS
        if s.model.is_gemma
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape, grad in CASES:
        yield normal(*shape, grad=grad), normal(shape[-1], std=0.25, grad=grad), 1e-6
