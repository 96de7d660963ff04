"""Batch norm in training, a residual connection and ReLU, which end a block of ResNet.

It updates the running statistics in place.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .image_models import followed_by, image, norm_arguments


def reference(
    x: Tensor,
    residual: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
) -> Tensor:
    normalised = torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)
    return torch.nn.functional.relu(normalised + residual)


CASES = followed_by("add_relu")
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape in CASES:
        yield image(shape, mean=0.5), image(shape), *norm_arguments(shape[1])
