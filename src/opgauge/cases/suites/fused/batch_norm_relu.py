"""Batch norm in training and the ReLU that follows it, as in ResNet.

It updates the running statistics in place.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .image_models import followed_by, image, norm_arguments


def reference(
    x: Tensor, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor, momentum: float, eps: float
) -> Tensor:
    normalised = torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)
    return torch.nn.functional.relu(normalised)


CASES = followed_by("relu")
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape in CASES:
        yield image(shape, mean=0.5), *norm_arguments(shape[1])
