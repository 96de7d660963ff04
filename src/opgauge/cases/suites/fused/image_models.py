"""The batch norms of timm's ResNet-50 and EfficientNet-B0, as they train on 128 channels-last images under autocast.

Keep this file stable: an edit gives every case of the definitions that import it a new id.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import merged
from .random_inputs import normal

Shape = tuple[int, int, int, int]

BATCH = 128
SMALL = (3, 24, 5, 7)
# Each stage's width, blocks and first stride. EfficientNet's also have the factor by which a block widens its input.
RESNET_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
EFFICIENTNET_STAGES = (
    (16, 1, 1, 1), (24, 2, 2, 6), (40, 2, 2, 6), (80, 3, 2, 6), (112, 3, 1, 6), (192, 4, 2, 6), (320, 1, 1, 6),
)  # fmt: skip


def _resnet() -> Iterator[tuple[str, int, int]]:
    """Yields what follows each batch norm, with its channels and the side of its image."""
    yield "relu", 64, 112
    side = 56
    for width, blocks, stride in RESNET_STAGES:
        for block in range(blocks):
            yield "relu", width, side
            side //= 1 if block else stride
            yield "relu", width, side
            yield "add_relu", 4 * width, side


def _efficientnet() -> Iterator[tuple[str, int, int]]:
    channels, side = 32, 112
    yield "silu", channels, side
    for width, blocks, stride, factor in EFFICIENTNET_STAGES:
        for block in range(blocks):
            if factor > 1:
                yield "silu", factor * channels, side
            side //= 1 if block else stride
            yield "silu", factor * channels, side
            channels = width
            if block:
                yield "add", channels, side
    yield "silu", 1280, side


def followed_by(ending: str) -> dict[Shape, dict[str, int]]:
    """The shape of each batch norm that has this ending, with its calls by model. A small one comes first."""
    models = {"resnet50/train": _resnet(), "efficientnet_b0/train": _efficientnet()}
    uses = (
        ((BATCH, channels, side, side), name, 1)
        for name, norms in models.items()
        for own, channels, side in norms
        if own == ending
    )
    return merged(SMALL, uses)


def image(shape: Shape, mean: float = 0.0) -> Tensor:
    batch, channels, height, width = shape
    return normal(batch, height, width, channels, mean=mean, dtype=torch.float16).permute(0, 3, 1, 2).requires_grad_()


def norm_arguments(channels: int) -> tuple[object, ...]:
    """The running mean and variance, the weight, the bias, the momentum and epsilon."""
    running_mean = normal(channels, std=0.25, dtype=torch.float32)
    running_var = torch.empty(channels, dtype=torch.float32).uniform_(0.5, 2.0)
    weight, bias = (normal(channels, mean=mean, std=0.25, grad=True, dtype=torch.float32) for mean in (1.0, 0.0))
    return running_mean, running_var, weight, bias, 0.1, 1e-5
