"""Tells a table, such as a mask or rotary embedding's cosines, from a tensor of random values.

A kernel may rely on a table's structure. So the judge keeps the author's values there, as it does for integers.
"""

import math

import torch

# Only a corner of a large tensor is looked at, of up to this many elements along each dimension.
CORNER = 256
MOST_ELEMENTS = 2**18
# Neighbours in random values correlate by less than this many standard errors.
STANDARD_ERRORS = 6
LEAST_CORRELATION = 0.4
FEWEST_ELEMENTS = 16


def is_table(tensor: torch.Tensor, *, is_alone: bool) -> bool:
    """Whether a float tensor has a structure. One that `is_alone` in its call is data, even if it is smooth."""
    if tensor.numel() < FEWEST_ELEMENTS:
        return False
    corner = _corner(tensor).double()
    if not corner.isfinite().all() or corner.min() <= torch.finfo(tensor.dtype).min / 2 < -1e4:
        return True
    if corner.min() == corner.max():
        return False
    return _repeats_itself(tensor, corner) or (not is_alone and _is_smooth(corner))


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    room, cuts = MOST_ELEMENTS, []
    for size in reversed(tensor.shape):
        cuts.append(slice(taken := max(min(size, CORNER, room), 1)))
        room //= taken
    return tensor[tuple(reversed(cuts))]


def _repeats_itself(tensor: torch.Tensor, corner: torch.Tensor) -> bool:
    """Symmetric, triangular, or with rows whose halves or pairs are equal."""
    is_square = corner.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] > 2
    if is_square and any(torch.equal(corner, each) for each in (corner.mT, corner.triu(), corner.tril())):
        return True
    if (size := tensor.shape[-1]) % 2 or size < 4:
        return False
    first, second = (_corner(each).double() for each in tensor.chunk(2, -1))
    return torch.equal(first, second) or torch.equal(corner[..., 0::2], corner[..., 1::2])


def _is_smooth(corner: torch.Tensor) -> bool:
    centred = corner - corner.mean()
    least = max(LEAST_CORRELATION, min(STANDARD_ERRORS / math.sqrt(corner.numel()), 0.8)) * centred.square().mean()
    pairs = (
        centred.narrow(dim, 1, size - 1) * centred.narrow(dim, 0, size - 1)
        for dim, size in enumerate(corner.shape)
        if size >= 4
    )
    return any(each.mean() > least for each in pairs)
