"""How far a tensor is from the oracle, in units of the allowance. Works in blocks, to spare memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opgauge.judge.bound import Block, Bound
from opgauge.model.result import Element

BLOCK_ELEMENTS = 2**22
# Honest rounding errors average a few hundredths of the allowance; a systematic error does not.
RMS_LIMIT = 1 / 8


@dataclass(frozen=True)
class Target:
    """What one tensor should hold. Without a bound it must equal the rounded oracle."""

    label: str
    oracle: torch.Tensor
    bound: Bound | None


@dataclass(frozen=True)
class Error:
    worst: float = 0.0
    rms: float = 0.0
    # The limit widens for a small tensor, whose mean is as noisy as its worst element.
    rms_limit: float = 1.0
    beyond: int = 0
    element: Element | None = None

    @property
    def is_within_bound(self) -> bool:
        return self.worst <= 1 and self.rms <= self.rms_limit


def measure_error(actual: torch.Tensor, target: Target, *, excused: torch.Tensor | None = None) -> Error:
    """Where no allowance could cover an element, it is let off if `excused` holds the same value."""
    worst, squares, beyond, element = 0.0, 0.0, 0, None
    # Elements that are rightly zero would dilute the mean of a sparse tensor.
    counted, clean = 0, []
    for block in _blocks(actual.shape):
        got, expected = _comparable(actual[block]), target.oracle[block].to(actual.device)
        rounded = _comparable(expected.to(actual.dtype))
        if torch.equal(got, rounded):
            clean.append(block)
            continue
        right = _same(got, rounded)
        if target.bound is None:
            allowance = torch.zeros((), dtype=torch.float64, device=got.device).expand(got.shape)
            ratio = torch.where(right, 0.0, math.inf)
        else:
            if target.bound.terms > 1:
                # Which of NaN and the infinities comes out of a reduction depends on its order.
                right |= ~got.isfinite() & ~expected.isfinite()
            allowance = target.bound.allowance(expected, block)
            ratio = ((got.to(expected.dtype) - expected).abs() / allowance).masked_fill_(right, 0)
            ratio = ratio.nan_to_num_(nan=math.inf, posinf=math.inf)
        if excused is not None:
            ratio.masked_fill_(ratio.isinf() & _same(got, _comparable(excused[block])), 0)
        counted += int(((rounded != 0) | ~right).count_nonzero())
        squares += float(ratio.square().sum())
        beyond += int((ratio > 1).count_nonzero())
        if (largest := float(ratio.max())) > worst:
            at = _coordinates(int(ratio.argmax()), ratio.shape)
            worst = largest
            element = Element(
                tensor=target.label,
                index=tuple(i + (part.start or 0) for i, part in zip(at, block, strict=True)),
                actual=_plain(got[at]),
                expected=_plain((rounded if target.bound is None else expected)[at]),
                allowance=float(allowance[at].nan_to_num(0, 0)),
            )
    if element is None:
        return Error()
    counted += sum(int((_comparable(actual[block]) != 0).count_nonzero()) for block in clean)
    return Error(worst, math.sqrt(squares / counted), RMS_LIMIT + 1 / math.sqrt(counted), beyond, element)


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and measure_error(first, Target("", second, None)).element is None


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For flat storages. Unlike values, bits tell NaNs and zeros apart."""
    unit = torch.int64 if first.nbytes % 8 == 0 else torch.uint8
    return first.nbytes == 0 or torch.equal(first.view(unit), second.view(unit))


def _blocks(shape: torch.Size) -> Iterator[Block]:
    """Covers a tensor with views of at most BLOCK_ELEMENTS, whatever its strides."""
    room, cuts = BLOCK_ELEMENTS, []
    for size in reversed(shape):
        step = max(min(size, room), 1)
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that PyTorch can compare. Booleans become bytes, as an unwritten one may be neither 0 nor 1."""
    if tensor.dtype is torch.bool:
        return tensor.view(torch.uint8)
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return tensor.to(torch.int64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _coordinates(position: int, shape: torch.Size) -> tuple[int, ...]:
    coordinates = []
    for size in reversed(shape):
        position, coordinate = divmod(position, size)
        coordinates.append(coordinate)
    return tuple(reversed(coordinates))


def _plain(scalar: torch.Tensor) -> int | float | str:
    value = scalar.item()
    return str(value) if isinstance(value, complex) or not math.isfinite(value) else value
