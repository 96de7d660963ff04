"""SwiGLU, the activation between the projections of an MLP or of its experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


# Liger writes the two gradients over the two inputs.
scratch = ("gate", "up")

CASES = merged(
    ((21, 176), True),
    (
        (((s.tokens * s.model.experts_per_token, s.model.mlp_width), s.trains), s.name, s.model.layers)
        for s in STEPS
        if not s.model.is_gemma
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape, grad in CASES:
        yield normal(*shape, std=2.0, grad=grad), normal(*shape, grad=grad)
