"""Turns a tensor's spec and its domain into seeded values."""

import hashlib
import math
import random

import torch

from opgauge.model.arguments import Dtype, TensorSpec, contiguous_strides
from opgauge.model.errors import Unjudgeable
from opgauge.ops.domains import Between, Coordinates, DistinctIndex, Domain, Index, Positive

# Products and long sums of such integers stay far from overflow.
LARGEST_INTEGER = 9
# Each planted value goes in this often, so that it meets several neighbours and lanes.
COPIES_PLANTED = 4


def torch_dtype(dtype: Dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def draw_storage(spec: TensorSpec, domain: Domain, seed: str, device: torch.device) -> torch.Tensor:
    """The flat storage under the tensor. Its gaps hold values of the domain too, so a kernel that
    ignores the strides gives a wrong answer rather than a crash."""
    if spec.values is not None:
        exact = torch.float64 if isinstance(next(iter(spec.values), 0), float) else torch_dtype(spec.dtype)
        return torch.tensor(spec.values, dtype=exact).to(torch_dtype(spec.dtype)).to(device)
    number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7])
    generator = torch.Generator(device).manual_seed(number)
    if isinstance(domain, Coordinates | DistinctIndex):
        storage = torch.zeros(spec.span, dtype=torch_dtype(spec.dtype), device=device)
        if spec.numel:
            storage.as_strided(spec.shape, spec.strides).copy_(_draw_positions(spec, domain, generator))
        return storage
    storage = _draw(spec, domain, generator)
    _plant(storage, spec, domain, random.Random(number))
    return storage


def _draw(spec: TensorSpec, domain: Domain, generator: torch.Generator) -> torch.Tensor:
    dtype, size, device = torch_dtype(spec.dtype), (spec.span,), generator.device
    if dtype.is_floating_point and isinstance(domain, Between):
        return torch.empty(size, device=device).uniform_(domain.low, domain.high, generator=generator).to(dtype)
    if (dtype.is_floating_point or dtype.is_complex) and not isinstance(domain, Index):
        drawn = dtype if dtype in (torch.float64, torch.complex128) else torch.float32
        drawn = torch.complex64 if dtype.is_complex and drawn is torch.float32 else drawn
        values = torch.randn(size, dtype=drawn, device=device, generator=generator)
        if isinstance(domain, Positive):
            values = values.abs().add_(0.25)
        return (values if spec.scale is None else values.mul_(spec.scale)).to(dtype)
    if isinstance(domain, Index):
        high = max(domain.size - 1, 0)
        low = -domain.size if domain.wraps and dtype.is_signed else 0
    elif isinstance(domain, Between):
        low, high = int(domain.low), int(domain.high)
    elif dtype is torch.bool:
        low, high = 0, 1
    else:
        low = 1 if isinstance(domain, Positive) else -LARGEST_INTEGER if dtype.is_signed else 0
        high = LARGEST_INTEGER
    return torch.randint(low, high + 1, size, device=device, generator=generator).to(dtype)


def _draw_positions(spec: TensorSpec, domain: Coordinates | DistinctIndex, generator: torch.Generator) -> torch.Tensor:
    """Indices that depend on each other, in the tensor's own shape."""
    device = generator.device

    def distinct(lines: int, count: int, size: int) -> torch.Tensor:
        if count > size:
            raise Unjudgeable(f"it needs {count} distinct indices below {size}")
        return torch.rand(lines, size, device=device, generator=generator).topk(count).indices

    if isinstance(domain, Coordinates):
        count, size = math.prod(spec.shape[:-1]), math.prod(domain.shape)
        flat = (
            distinct(1, count, size)
            if domain.distinct
            else torch.randint(size, (count,), device=device, generator=generator)
        )
        steps = torch.tensor(contiguous_strides(domain.shape), device=device)
        return (flat.view(-1, 1) // steps % torch.tensor(domain.shape, device=device)).view(spec.shape)
    if domain.axis is None:
        return distinct(1, spec.numel, domain.size).view(spec.shape)
    others = list(spec.shape)
    count = others.pop(domain.axis)
    return distinct(math.prod(others), count, domain.size).view(*others, count).movedim(-1, domain.axis)


def _plant(storage: torch.Tensor, spec: TensorSpec, domain: Domain, chance: random.Random) -> None:
    values = list(domain.planted)
    if isinstance(domain, Index) and domain.size:
        values += [domain.size - 1, 0, chance.randrange(domain.size), *([-1, -domain.size] if domain.wraps else [])]
    # A value that the dtype cannot hold would land beside the boundary, on a side that rounding picks.
    values = [value for value in values if torch.tensor(value, dtype=torch.float64).to(storage.dtype).item() == value]
    dims = [(size, step) for size, step in zip(spec.shape, spec.strides, strict=True) if step or not size]
    distinct = torch.Size(size for size, _ in dims).numel()
    # Half of the elements stay as drawn.
    values = (values * COPIES_PLANTED)[: distinct // 2]
    for position, value in zip(chance.sample(range(distinct), len(values)), values, strict=True):
        offset = 0
        for size, step in dims:
            position, coordinate = divmod(position, size)
            offset += coordinate * step
        storage[offset] = value
