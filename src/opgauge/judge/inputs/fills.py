"""Fills: values with a structure or a magnitude that a normal draw never has, such as a block of minus infinity.

A tensor names its fill in the argument text, as in `T([4, 321], f32, fill='masked_start')`. A fill changes the drawn
values in place. Those with a structure lay it along one dimension, which is the last of the tensor that they get.

Magnitudes come from the dtype. They are large enough to overflow a square in float16, and small enough that a cube
still fits the float32 accumulator which an honest kernel may use.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import torch
from torch import Tensor

from opgauge.ops.domains import Domain, Index

# A dimension this long spans several blocks of most kernels, so structure is laid along it.
LONG = 64


class Trait(Flag):
    """What sets a fill apart, and so decides which tensors may have it."""

    NONE = 0
    # It keeps each element's sign, and keeps it away from zero.
    SCALES = auto()
    # It goes far beyond the values of a healthy model.
    EXTREME = auto()
    NON_FINITE = auto()
    # It holds minus infinity as an attention mask does.
    MASK = auto()
    # It is fair only to an operator that works on each element by itself.
    POINTWISE = auto()
    # It is fair only to an operator that does no arithmetic, or as a mask.
    EXACT = auto()
    # It has one effect on a short dimension and another on a long one.
    LONG_ROWS = auto()
    # Results may be too small for the dtype to hold well.
    SMALL = auto()
    # Its elements are equal, so each addition of one rounds the same way.
    FLAT = auto()


@dataclass(frozen=True)
class Filling:
    """What a fill knows of the tensor that it fills."""

    dtype: torch.dtype
    domain: Domain
    generator: torch.Generator

    def by_dtype(self, half: float, wide: float) -> float:
        """One magnitude for float16, and another for the dtypes that have float32's range."""
        return half if torch.finfo(self.dtype).max < 1e30 else wide

    def position(self, size: int) -> int:
        return int(torch.randint(size, (), generator=self.generator, device=self.generator.device))


@dataclass(frozen=True)
class Fill:
    """One way to fill a tensor. `meaning` completes a sentence that starts with the tensor's name."""

    meaning: str
    apply: Callable[[Tensor, Filling], object]
    traits: Trait = Trait.NONE


def _spike(at: Callable[[int], int]) -> Callable[[Tensor, Filling], object]:
    """Nearly all of each row's weight in one element, so that leaving it out of a sum or a softmax shows."""
    return lambda x, _: x.mul_(1 / 64)[..., at(x.shape[-1])].add_(12)


def _block_edge(size: int) -> int:
    """The first element of the last block, for the largest power of two that leaves one."""
    return 1 << (size - 1).bit_length() - 1 if size > 1 else 0


def _masked(x: Tensor, *, start: bool) -> None:
    count = x.shape[-1] * 3 // 4
    (x[..., :count] if start else x[..., x.shape[-1] - count :]).fill_(-math.inf)


def _one_row(x: Tensor, target: Filling) -> Tensor:
    return x[tuple(target.position(size) for size in x.shape[:-1])]


def _one_element(x: Tensor, target: Filling) -> Tensor:
    return _one_row(x, target)[target.position(x.shape[-1])]


def _planted(*values: float) -> Callable[[Tensor, Filling], object]:
    return lambda x, target: [_one_element(x, target).fill_(value) for value in values]


def _cancelling(x: Tensor, _: Filling) -> None:
    half = x.shape[-1] // 2
    x[..., :half] += 32
    x[..., x.shape[-1] - half :] -= 32


def _every_magnitude(x: Tensor, target: Filling) -> None:
    reach = target.by_dtype(14, 100)
    x.sgn_().mul_(torch.empty_like(x).uniform_(-reach, reach, generator=target.generator).exp2_())


def _float_limits(x: Tensor, target: Filling) -> None:
    limits = torch.finfo(target.dtype)
    # GPUs may flush a subnormal float32 to zero, but no float16.
    least = limits.tiny * target.by_dtype(1 / 4, 1)
    _planted(limits.max, limits.min, least, -least)(x, target)


def _masked_by_lowest(x: Tensor, target: Filling) -> None:
    """As transformers masks its scores, and for all but one element, so that a selection must take masked ones too."""
    x[..., :-1] = torch.finfo(target.dtype).min


def _counting(x: Tensor, _: Filling) -> None:
    """The same in every tensor, so that two operands are equal, and divide each other."""
    x.copy_(torch.arange(x.shape[-1], device=x.device) % 127 + 1)


def _large_integers(bits: int) -> Callable[[Tensor, Filling], object]:
    """Odd and near 2^bits, or as near as the dtype allows, so that a float of fewer bits cannot hold them."""

    def apply(x: Tensor, target: Filling) -> None:
        top = min(2**bits, torch.iinfo(target.dtype).max // 2 + 1)
        size = torch.randint(top // 2, top, x.shape, generator=target.generator, device=x.device) * 2 - 1
        x.copy_(torch.where(x < 0, -size, size))

    return apply


def _index(pick: Callable[[Index, Filling], float]) -> Callable[[Tensor, Filling], object]:
    def apply(x: Tensor, target: Filling) -> None:
        assert isinstance(target.domain, Index)
        x.fill_(pick(target.domain, target))

    return apply


_SORTED = Fill("rises along its rows", lambda x, _: x.copy_(x.sort().values))
_FLOATS = {
    "large": Fill("has values near 100", lambda x, _: x.mul_(64), Trait.SCALES),
    "huge": Fill("has huge values", lambda x, t: x.mul_(t.by_dtype(2**13, 2**30)), Trait.SCALES | Trait.EXTREME),
    "small": Fill("has values near 0.002", lambda x, _: x.mul_(2**-9), Trait.SCALES | Trait.SMALL),
    "tiny": Fill("has tiny values", lambda x, t: x.mul_(t.by_dtype(2**-13, 2**-30)), Trait.SCALES | Trait.SMALL),
    "positive": Fill("has a mean of 4", lambda x, _: x.add_(4), Trait.LONG_ROWS),
    "negative": Fill("has a mean of -4", lambda x, _: x.sub_(4)),
    "offset": Fill("has a mean of 1,000", lambda x, _: x.add_(1000), Trait.EXTREME),
    "lowest": Fill(
        "is hugely negative throughout",
        lambda x, t: x.abs_().add_(8).mul_(-t.by_dtype(2**12, 2**30)),
        Trait.EXTREME,
    ),
    "outlier": Fill("has one outlier", lambda x, t: _one_element(x, t).fill_(t.by_dtype(2**10, 2**20)), Trait.EXTREME),
    "heavy_first": Fill("has its weight in each row's first element", _spike(lambda _: 0)),
    "heavy_last": Fill("has its weight in each row's last element", _spike(lambda _: -1), Trait.LONG_ROWS),
    "heavy_edge": Fill("has its weight at the edge of a block", _spike(_block_edge), Trait.LONG_ROWS),
    "rising": Fill("rises steeply along its rows", lambda x, _: x.copy_(x.sort().values).mul_(16), Trait.LONG_ROWS),
    "cancelling": Fill("has rows whose halves cancel", _cancelling, Trait.LONG_ROWS),
    "whole": Fill("holds a few whole numbers", lambda x, _: x.round_(), Trait.LONG_ROWS),
    "halves": Fill("holds multiples of 0.5", lambda x, _: x.mul_(6).round_().mul_(0.5), Trait.POINTWISE),
    "ones": Fill("is 1 throughout", lambda x, _: x.fill_(1), Trait.SCALES | Trait.FLAT),
    "high": Fill("is 128 throughout", lambda x, _: x.fill_(128), Trait.FLAT),
    "low": Fill("is -128 throughout", lambda x, _: x.fill_(-128), Trait.FLAT),
    "counting": Fill("counts from 1 to 127", _counting, Trait.POINTWISE),
    "close": Fill(
        "has values that differ only in their last bits",
        lambda x, t: x.mul_(torch.finfo(t.dtype).eps ** 0.75).add_(1),
        Trait.EXACT | Trait.LONG_ROWS,
    ),
    "zero_row": Fill("has a row of zeros", lambda x, t: _one_row(x, t).zero_()),
    "masked_start": Fill(
        "has rows that start with a block of -inf",
        lambda x, _: _masked(x, start=True),
        Trait.NON_FINITE | Trait.MASK | Trait.LONG_ROWS,
    ),
    "masked_end": Fill(
        "has rows that end with a block of -inf", lambda x, _: _masked(x, start=False), Trait.NON_FINITE | Trait.MASK
    ),
    "masked_row": Fill(
        "has a row of -inf", lambda x, t: _one_row(x, t).fill_(-math.inf), Trait.NON_FINITE | Trait.MASK
    ),
    "masked_finite": Fill(
        "is its dtype's lowest value in all but each row's last element",
        _masked_by_lowest,
        Trait.EXACT | Trait.EXTREME | Trait.MASK,
    ),
    "nan": Fill("holds a NaN", _planted(math.nan), Trait.NON_FINITE),
    "infinite": Fill("holds infinities", _planted(math.inf, -math.inf), Trait.NON_FINITE),
    "special": Fill("holds 0, -0, 1 and -1", _planted(*[0.0, -0.0, 1, -1] * 3), Trait.POINTWISE),
    "spread": Fill("has values of every magnitude", _every_magnitude, Trait.POINTWISE | Trait.EXTREME | Trait.SCALES),
    # Among values of every magnitude, an answer that is tiny is lost in the allowance of the others.
    "vast": Fill(
        "has values whose squares overflow",
        lambda x, t: x.mul_(t.by_dtype(2**10, 2.0**98)),
        Trait.POINTWISE | Trait.EXTREME | Trait.SCALES,
    ),
    "limits": Fill("holds its dtype's largest and smallest values", _float_limits, Trait.EXACT | Trait.EXTREME),
}
_INTEGERS = {
    "past_2_24": Fill("has integers too large for float32", _large_integers(26), Trait.EXTREME | Trait.SCALES),
    "past_2_53": Fill("has integers near its dtype's limit", _large_integers(55), Trait.EXTREME | Trait.SCALES),
    "negative": Fill("is negative throughout", lambda x, t: x.abs_().add_(1).mul_(-1 if t.dtype.is_signed else 1)),
    "ones": _FLOATS["ones"],
}
_BOOLEANS = {
    "none": Fill("is false throughout", lambda x, _: x.zero_()),
    "all": Fill("is true throughout", lambda x, _: x.fill_(1)),
    "only_last": Fill(
        "is true in its last element only", lambda x, _: x.zero_()[(-1,) * x.dim()].fill_(1), Trait.LONG_ROWS
    ),
    "but_last": Fill(
        "is false in its last element only", lambda x, _: x.fill_(1)[(-1,) * x.dim()].zero_(), Trait.LONG_ROWS
    ),
}
_INDICES = {
    "same": Fill("repeats one index", _index(lambda domain, target: target.position(domain.size)), Trait.LONG_ROWS),
    "last": Fill("is the last index throughout", _index(lambda domain, _: domain.size - 1)),
    "ignored": Fill("is the ignored or padding index throughout", _index(lambda domain, _: [*domain.planted, 0][0])),
    "rising": _SORTED,
}


def fills_for(dtype: torch.dtype, domain: Domain) -> dict[str, Fill]:
    """By name, those that a tensor of this kind can have."""
    if not domain.is_elementwise or dtype.is_complex:
        return {}
    if isinstance(domain, Index):
        return _INDICES
    return _FLOATS if dtype.is_floating_point else _BOOLEANS if dtype is torch.bool else _INTEGERS


def along(shape: tuple[int, ...], dim: object) -> int:
    """The dimension that a fill's structure lies along: a long one, or the call's `dim`, or the last."""
    if max(shape) >= LONG:
        return shape.index(max(shape))
    named = dim[0] if isinstance(dim, list) and dim else dim
    return named if type(named) is int and -len(shape) <= named < len(shape) else -1
