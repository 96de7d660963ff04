"""Turns a tensor's spec and its domain into seeded values."""

import hashlib
import math
import random
from dataclasses import dataclass

import torch

from opgauge.judge.inputs.distributions import draw_distribution, follows_distribution
from opgauge.judge.inputs.fills import Filling, along, fills_for
from opgauge.judge.inputs.positions import draw_positions
from opgauge.ops.domains import Between, Derived, Domain, Index, Nonzero, Positive, Signed, Tied
from opgauge.records.arguments import Dtype, TensorSpec
from opgauge.records.errors import Unjudgeable

# Products and long sums of such integers stay far from overflow.
LARGEST_INTEGER = 9
# Each planted value goes in this often, so that it meets several neighbours and lanes.
COPIES_PLANTED = 4
AWAY_FROM_ZERO = 0.25
# Values are drawn in a wider dtype, so a tensor with more elements than this is drawn in parts.
MOST_DRAWN_AT_ONCE = 2**24


@dataclass(frozen=True, kw_only=True)
class Variation:
    """How an edge case, or the need to avoid overflow, changes the draws that a rule leaves free."""

    is_edge: bool = False
    scale: float = 1.0
    shift: float = 0.0
    ties: bool = False
    planted: tuple[float, ...] = ()
    # Elements of storage before each tensor.
    offset: int = 0
    # Whether the bound allows for the answer's sensitivity to rounding. None leaves that to the values.
    is_sensitive: bool | None = None


def torch_dtype(dtype: Dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def draw_storage(
    spec: TensorSpec, domain: Domain, variation: Variation, seed: str, device: torch.device, dim: object = None
) -> torch.Tensor:
    """The flat storage under the tensor. Its gaps hold values of the domain too, so a kernel that
    ignores the strides gives a wrong answer rather than a crash. `dim` is the call's argument of that name."""
    dtype, offset = torch_dtype(spec.dtype), (variation.offset or spec.offset) if spec.numel else 0
    if spec.values is not None:
        exact = torch.float64 if isinstance(next(iter(spec.values), 0), float) else dtype
        return torch.tensor(spec.values, dtype=exact).to(dtype).to(device)
    if isinstance(domain, Index) and domain.size == 0 and spec.numel:
        raise Unjudgeable("no index into an empty dimension is valid")
    number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7])
    generator = torch.Generator(device).manual_seed(number)
    if follows_distribution(spec, domain):
        return draw_distribution(spec, dtype, generator)
    if not domain.is_elementwise:
        storage = torch.zeros(offset + spec.span, dtype=dtype, device=device)
        if spec.numel and not isinstance(domain, Derived):
            stored = tuple(slice(None) if step else slice(1) for step in spec.strides)
            storage.as_strided(spec.shape, spec.strides, offset)[stored] = draw_positions(spec, domain, generator)[
                stored
            ]
        return storage
    is_free = isinstance(domain, Signed | Tied)
    drawn = Tied() if is_free and variation.ties else domain
    draw = (
        _draw_floats
        if (dtype.is_floating_point or dtype.is_complex) and not isinstance(domain, Index)
        else _draw_integers
    )
    if spec.fill is not None and spec.numel:
        return _filled(
            draw(offset + spec.span, spec, drawn, Variation(), generator), spec, domain, variation, generator, dim
        )
    varied, count = variation if is_free else Variation(), offset + spec.span
    if count <= MOST_DRAWN_AT_ONCE:
        storage = draw(count, spec, drawn, varied, generator).to(dtype)
    else:
        storage = torch.empty(count, dtype=dtype, device=device)
        for part in storage.split(MOST_DRAWN_AT_ONCE // 4):
            part.copy_(draw(len(part), spec, drawn, varied, generator))
    planted = _planted(domain, random.Random(number)) if variation.scale or not is_free else []
    extremes = [each for each in variation.planted if is_free and (domain.takes_nan or not math.isnan(each))]
    _plant(storage[offset:], spec, planted, extremes, random.Random(number))
    return storage


def _filled(
    storage: torch.Tensor,
    spec: TensorSpec,
    domain: Domain,
    variation: Variation,
    generator: torch.Generator,
    dim: object,
) -> torch.Tensor:
    dtype, fills = torch_dtype(spec.dtype), fills_for(torch_dtype(spec.dtype), domain)
    if spec.fill not in fills:
        raise Unjudgeable(f"this tensor has no fill named {spec.fill!r}; it can have {', '.join(fills) or 'none'}")
    wide = storage if storage.is_floating_point() else storage.long()
    shape = tuple(size if step else 1 for size, step in zip(spec.shape, spec.strides, strict=True)) or (1,)
    elements = wide.as_strided(shape, spec.strides or (1,), len(wide) - spec.span)
    fills[spec.fill].apply(elements.movedim(along(shape, dim), -1), Filling(dtype, domain, generator))
    return (wide.mul_(variation.scale) if wide.is_floating_point() else wide).to(dtype)


def _draw_floats(
    count: int, spec: TensorSpec, domain: Domain, variation: Variation, generator: torch.Generator
) -> torch.Tensor:
    dtype, device = torch_dtype(spec.dtype), generator.device
    if dtype not in (torch.float64, torch.complex128):
        dtype = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.empty(count, dtype=dtype, device=device)
    if isinstance(domain, Between):
        return values.uniform_(domain.low, domain.high, generator=generator)
    values.normal_(generator=generator)
    if isinstance(domain, Tied) and not dtype.is_complex:
        values.round_()
    elif isinstance(domain, Positive):
        values = values.abs().add_(AWAY_FROM_ZERO)
    elif isinstance(domain, Nonzero):
        values += AWAY_FROM_ZERO * values.sgn()
    if variation.shift:
        values += variation.shift
    scale = (
        variation.scale
        * (1 if spec.scale is None else spec.scale)
        * (domain.scale if isinstance(domain, Signed) else 1)
    )
    return values if scale == 1 else values.mul_(scale)


def _draw_integers(
    count: int, spec: TensorSpec, domain: Domain, variation: Variation, generator: torch.Generator
) -> torch.Tensor:
    dtype = torch_dtype(spec.dtype)
    if isinstance(domain, Index):
        low, high = -domain.size if domain.wraps and dtype.is_signed else 0, max(domain.size - 1, 0)
    elif isinstance(domain, Between):
        low, high = int(domain.low), int(domain.high)
    elif dtype is torch.bool or variation.scale == 0:
        low, high = 0, int(variation.scale != 0)
    else:
        high = 2 if isinstance(domain, Tied) else LARGEST_INTEGER
        low = 1 if isinstance(domain, Positive) else -high if dtype.is_signed else 0
    # A byte each, where that is enough, keeps a case of billions of elements within memory.
    narrow = torch.int8 if -128 <= low <= high < 127 else torch.int64
    values = torch.randint(low, high + 1, (count,), dtype=narrow, device=generator.device, generator=generator)
    return values.masked_fill_(values == 0, 1) if isinstance(domain, Nonzero) else values


def _planted(domain: Domain, chance: random.Random) -> list[float]:
    values = list(domain.planted)
    if isinstance(domain, Index) and domain.size:
        values += [domain.size - 1, 0, chance.randrange(domain.size), *([-1, -domain.size] if domain.wraps else [])]
    return values


def _plant(
    storage: torch.Tensor, spec: TensorSpec, often: list[float], once: list[float], chance: random.Random
) -> None:
    def fits(value: float) -> bool:
        """One that the dtype cannot hold would land beside its boundary, on a side that rounding picks."""
        if not math.isfinite(value):
            return storage.is_floating_point()
        return bool(torch.tensor(value, dtype=torch.float64).to(storage.dtype).item() == value)

    dims = [(size, step) for size, step in zip(spec.shape, spec.strides, strict=True) if step or not size]
    distinct = math.prod(size for size, _ in dims)
    # Half of the elements stay as drawn.
    values = [*filter(fits, once), *list(filter(fits, often)) * COPIES_PLANTED][: distinct // 2]
    for position, value in zip(chance.sample(range(distinct), len(values)), values, strict=True):
        offset = 0
        for size, step in dims:
            position, coordinate = divmod(position, size)
            offset += coordinate * step
        storage[offset] = value
