"""RMS norm, as Llama has it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import norm_weight, normal


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


# Liger writes the input's gradient over the output's.
scratch = ("grad_output",)

CASES = merged(
    ((3, 7, 96), True),
    (
        # OLMo's layers also normalise their queries and keys, over the whole width.
        (((s.batch, s.length, s.model.width), s.trains), s.name, (4 if "olmo" in s.name else 2) * s.model.layers + 1)
        for s in STEPS
        if not s.model.is_gemma
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape, grad in CASES:
        yield normal(*shape, grad=grad), norm_weight(shape[-1], grad=grad), 1e-6
