"""Layer norm with a weight and a bias. No language model of `modern` has one, so the shapes are its encoders'."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import merged
from .random_inputs import norm_weight, normal


def reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


# Each with the shape of its hidden states, and its number of layers.
ENCODERS = {
    "vit-large-16": ((32, 197, 1024), 24),
    "dinov2-base": ((8, 1370, 768), 12),
    "siglip-so400m-384": ((8, 729, 1152), 27),
}
CASES = merged(
    ((3, 7, 96), True),
    (
        ((shape, mode == "train"), f"{name}/{mode}", 2 * layers + 1)
        for name, (shape, layers) in ENCODERS.items()
        for mode in ("train", "infer")
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape, grad in CASES:
        x, bias = normal(*shape, mean=0.5, grad=grad), normal(shape[-1], std=0.25, grad=grad)
        yield x, norm_weight(shape[-1], grad=grad), bias, 1e-6
