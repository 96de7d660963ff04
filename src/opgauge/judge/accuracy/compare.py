"""This module measures how far a tensor is from the oracle, in allowances. It works in blocks, to spare memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from opgauge.judge.accuracy.bound import Block, Bound
from opgauge.records.result import Element

# A GPU needs larger blocks to hide its launches.
BLOCK_ELEMENTS = {"cpu": 2**22, "cuda": 2**24}
# The devices on which fetching a value means a wait.
WAITED_FOR = ("cuda",)
# Honest rounding errors average a few hundredths of the allowance; a systematic error does not.
RMS_LIMIT = 1 / 8


@dataclass(frozen=True)
class Target:
    """A target says what one tensor should hold. Without a bound, the tensor must equal the rounded oracle."""

    label: str
    oracle: torch.Tensor
    bound: Bound | None
    # The least allowance of each element, where dithered runs have shown how far it can move.
    spread: torch.Tensor | None = None
    # An error up to this size counts as no more than one allowance, so a few elements may have it but not many.
    rare_error: torch.Tensor | None = None

    def scaled(self, factor: float) -> "Target":
        """Returns the target with its allowance multiplied by `factor`. An exact one stays exact."""
        return self if self.bound is None or factor == 1 else replace(self, bound=replace(self.bound, factor=factor))


@dataclass(frozen=True)
class Error:
    """An error says how far a tensor is from the oracle, at worst and in RMS, each as a share of the allowance."""

    worst: float = 0.0
    rms: float = 0.0
    # The limit widens for a small tensor, whose mean is as noisy as its worst element.
    rms_limit: float = 1.0
    # How many elements exceed their allowance.
    beyond: int = 0
    # The worst element, if the error is beyond the bound.
    element: Element | None = None

    @property
    def factor(self) -> float:
        """The least factor on the allowance that would put this error within the bound."""
        return max(self.worst, self.rms / self.rms_limit)

    @property
    def is_within_bound(self) -> bool:
        return self.worst <= 1 and self.rms <= self.rms_limit


def measure_error(actual: torch.Tensor, target: Target, *, tolerated: torch.Tensor | None = None) -> Error:
    """Compares a tensor with its target. An element that no allowance could cover is let off if `tolerated` equals it.

    Each wait for a shared device costs a turn of every worker, so the blocks' figures are fetched together.
    """
    differing, clean, figures = [], [], []
    for block in _blocks(actual.shape, actual.device):
        compared = _Compared(actual, target, block)
        if compared.is_exact():
            clean.append(block)
            continue
        ratio, _, counted = compared.ratios(tolerated)
        differing.append(block)
        figures.append(torch.stack([ratio.max(), ratio.square().sum(), (ratio > 1).sum(), counted.sum()]))
    if not figures:
        return Error()
    # Elements that are rightly zero would dilute the mean of a sparse tensor, so they are not counted.
    nonzero = sum(_comparable(actual[block]).count_nonzero() for block in clean)
    figures[0][3] += nonzero
    largest, squares, beyond, counts = torch.stack(figures).T.tolist()
    if (worst := max(largest)) == 0:
        return Error()
    count = sum(counts)
    is_random = target.bound is None or target.bound.coherence is None
    rms_limit = RMS_LIMIT + 1 / math.sqrt(count if is_random else 1)
    # An integer that has flipped is a whole step off, so the mean says nothing.
    rms_limit = 1.0 if target.bound is None and target.spread is not None else rms_limit
    error = Error(worst, math.sqrt(sum(squares) / count), rms_limit, int(sum(beyond)))
    if error.is_within_bound:
        return error
    return replace(error, element=_Compared(actual, target, differing[largest.index(worst)]).worst_element(tolerated))


class _Compared:
    """One block of a tensor, together with the same block of the oracle."""

    def __init__(self, actual: torch.Tensor, target: Target, block: Block) -> None:
        self._target, self._block = target, block
        self._got, self._expected = _comparable(actual[block]), target.oracle[block].to(actual.device)
        self._rounded = _comparable(self._expected.to(actual.dtype))

    def is_exact(self) -> bool:
        return torch.equal(self._got, self._rounded)

    def ratios(self, tolerated: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each element's error over its allowance, that allowance, and whether it counts towards the mean."""
        got, expected, bound = self._got, self._expected, self._target.bound
        right = _same(got, self._rounded)
        spread = None if self._target.spread is None else self._target.spread[self._block]
        if bound is None and spread is not None:
            allowance = spread
            ratio = (expected.double() - got).abs().div_(spread).masked_fill_(right, 0).nan_to_num_(math.inf, math.inf)
        elif bound is None:
            allowance = torch.zeros((), dtype=torch.float64, device=got.device).expand(got.shape)
            ratio = torch.where(right, allowance, math.inf)
        else:
            if bound.terms > 1:
                # Which of NaN and the infinities comes out of a reduction depends on its order.
                is_fixed = expected.isneginf() if bound.keeps_minus_infinity else False
                right |= ~(got.isfinite() | expected.isfinite() | is_fixed)
            allowance = bound.allowance(expected, self._block)
            allowance = allowance if spread is None else allowance.maximum(spread * bound.factor)
            errors = (expected - got).abs()
            if (rare := self._target.rare_error) is not None:
                allowance = allowance.maximum(errors.minimum(rare[self._block] * bound.factor).nan_to_num_(0))
            ratio = errors.div_(allowance).masked_fill_(right, 0)
            ratio = ratio.nan_to_num_(nan=math.inf, posinf=math.inf)
        if tolerated is not None:
            ratio.masked_fill_(ratio.isinf() & _same(got, _comparable(tolerated[self._block])), 0)
        return ratio, allowance, (self._rounded != 0) | ~right

    def worst_element(self, tolerated: torch.Tensor | None) -> Element:
        ratio, allowance, _ = self.ratios(tolerated)
        at = _coordinates(int(ratio.argmax()), ratio.shape)
        return Element(
            tensor=self._target.label,
            index=tuple(i + (part.start or 0) for i, part in zip(at, self._block, strict=True)),
            actual=_plain(self._got[at]),
            expected=_plain((self._rounded if self._target.bound is None else self._expected)[at]),
            allowance=float(allowance[at].nan_to_num(0, 0)),
        )


def largest_errors(actual: torch.Tensor, oracle: torch.Tensor) -> tuple[float, float]:
    """Returns the largest absolute error and the largest relative error, of those that are finite."""
    largest = [[0.0, 0.0]]
    for block in _blocks(actual.shape, actual.device):
        expected = oracle[block].to(actual.device, torch.promote_types(oracle.dtype, torch.float64))
        error = (_comparable(actual[block]) - expected).abs()
        largest.append([float(each.nan_to_num(0, 0).max()) for each in (error, error / expected.abs())])
    absolute, relative = map(max, zip(*largest, strict=True))
    return absolute, relative


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and measure_error(first, Target("", second, None)).is_within_bound


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two flat storages. Unlike values, bits tell NaNs and signed zeros apart."""
    return first.nbytes == 0 or torch.equal(*_as_words(first, second))


def all_same_bits(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Compares the flat storages of each pair, with a single wait for their device."""
    if any(first.nbytes != second.nbytes for first, second in pairs):
        return False
    words = [_as_words(first, second) for first, second in pairs if first.nbytes]
    if len(words) < 2 or not all(each.device.type in WAITED_FOR for pair in words for each in pair):
        return all(itertools.starmap(torch.equal, words))
    return not any(torch.stack([torch.ne(*pair).any() for pair in words]).tolist())


def _as_words(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views two flat tensors of as many bytes as the widest integers that both can be."""
    unit, starts = torch.uint8, (each.storage_offset() * each.element_size() for each in (first, second))
    if not math.gcd(first.nbytes, *starts) % 8:
        unit = torch.int64
    return first.view(unit), second.view(unit)


def _blocks(shape: torch.Size, device: torch.device) -> Iterator[Block]:
    """Covers a tensor with views of at most BLOCK_ELEMENTS, whatever its strides."""
    room, cuts = BLOCK_ELEMENTS[device.type], []
    for size in reversed(shape):
        step = max(min(size, room), 1)
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Converts to a dtype that PyTorch can compare. Booleans become bytes, as an unwritten one may be any byte."""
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
