"""The oracle of GridSample. With `cubic` and `border`, ONNX's reference moves a point inside before it interpolates."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opgauge.ops.operator import Function

# The parameter of the cubic convolution.
CUBIC_A = -0.75


def _cubic(distance: Tensor) -> Tensor:
    near = ((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance**2 + 1
    return near.where(distance <= 1, (((distance - 5) * distance + 8) * distance - 4) * CUBIC_A)


def _reflected(place: Tensor, size: int, align_corners: int) -> Tensor:
    """The mirrors stand at the centres of the outer pixels if the corners are aligned, and else at their edges."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + span - ((place - low) % (2 * span) - span).abs() if span else place * 0


def _taps(
    coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each tap along one axis: its pixel, its weight, and whether it reads that pixel rather than a zero."""
    place = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    is_mirrored = padding_mode == "reflection"
    if mode == "nearest":
        taps = [((_reflected(place, size, align_corners) if is_mirrored else place).round(), torch.ones_like(place))]
    elif mode in ("linear", "bilinear"):
        taps = [(place.floor(), 1 - place % 1), (place.floor() + 1, place % 1)]
    elif mode in ("cubic", "bicubic"):
        taps = [(place.floor() + step, _cubic((place % 1 - step).abs())) for step in (-1, 0, 1, 2)]
    else:
        raise ValueError(f"there is no mode `{mode}`")
    for pixel, weight in taps:
        wanted = _reflected(pixel, size, align_corners) if is_mirrored and mode != "nearest" else pixel
        inside = wanted.nan_to_num(0).clamp(0, size - 1)
        yield inside.long(), weight, (inside == wanted) | (padding_mode != "zeros")


def _grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    # A point's coordinates come in the reverse order of the image's axes.
    coordinates = zip(grid.flatten(1, -2).flip(-1).unbind(-1), x.shape[2:], strict=True)
    axes = [list(_taps(each, size, mode, padding_mode, align_corners)) for each, size in coordinates]
    images, batch = x.double().movedim(1, -1), torch.arange(len(x), device=x.device)[:, None]
    total = images.new_zeros(())
    for taps in itertools.product(*axes):
        pixels, weights, are_read = zip(*taps, strict=True)
        values = images[(batch, *pixels)].where(torch.stack(are_read).all(0)[..., None], 0)
        total = total + values * torch.stack(weights).prod(0)[..., None]
    return total.mT.reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype).contiguous()


ORACLES: dict[str, Function] = {"GridSample": _grid_sample}
