"""A residual connection and the RMS norm that follows it. It returns the norm and the new residual."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import norm_weight, normal


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = x + residual
    wide = residual.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype), residual


# vLLM writes its two results over the first two arguments, and Liger a gradient over the output's.
scratch = ("x", "residual", "grad_output")

CASES = merged(
    ((3, 7, 96), True),
    (
        (((s.batch, s.length, s.model.width), s.trains), s.name, 2 * s.model.layers)
        for s in STEPS
        # OLMo 2 normalises before it adds.
        if not s.model.is_gemma and s.model.kind != "olmo2"
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape, grad in CASES:
        yield normal(*shape, grad=grad), normal(*shape, grad=grad), norm_weight(shape[-1], grad=grad), 1e-6
