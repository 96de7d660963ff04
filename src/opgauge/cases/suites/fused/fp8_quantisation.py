"""Quantises each token to FP8 with a scale of its own, as a server does before a linear layer.

It returns the values and the float32 scales, whose product is near `x`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def reference(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp_min(1e-12) / LARGEST
    return (wide / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scale


CASES = merged(
    (21, 96),
    (
        (shape, s.name, s.model.layers)
        for s in STEPS
        if not s.trains
        # The inputs of attention, of its output projection, of the MLP and of its down projection.
        for shape in (
            (s.tokens, s.model.width),
            (s.tokens, s.model.heads * s.model.head_dim),
            (s.tokens, s.model.width),
            (s.tokens * s.model.experts_per_token, s.model.mlp_width),
        )
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape in CASES:
        yield (normal(*shape),)
