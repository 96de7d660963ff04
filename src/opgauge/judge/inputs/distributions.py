"""This module makes the values of a tensor whose case names their distribution."""

import math

import torch

from opgauge.ops.domains import Between, Domain, Index, Nonzero, Positive, Signed, Tied
from opgauge.records.arguments import TensorSpec


def follows_distribution(spec: TensorSpec, domain: Domain) -> bool:
    """A pattern is always followed. A random draw gives way to the operator's rule if it might break that rule."""
    if spec.dist is None or spec.is_fixed:
        return spec.dist is not None
    name, *numbers = spec.dist
    low, high = (-math.inf, math.inf) if name == "normal" else (numbers[0], numbers[1] - (name == "randint"))
    match domain:
        case Positive():
            return bool(low > 0)
        case Nonzero():
            return bool(low > 0 or high < 0)
        case Between():
            return bool(domain.low <= low and high <= domain.high)
        case Index():
            return bool((-domain.size if domain.wraps else 0) <= low and high < domain.size)
    return isinstance(domain, Signed | Tied)


def draw_distribution(spec: TensorSpec, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    count, device = spec.numel, generator.device
    drawn = torch.float64 if dtype is torch.float64 else torch.float32
    match spec.dist:
        case ("normal", mean):
            spread = 1 if spec.scale is None else spec.scale
            values = torch.empty(count, dtype=drawn, device=device).normal_(generator=generator).mul_(spread).add_(mean)
        case ("uniform", low, high):
            values = torch.empty(count, dtype=drawn, device=device).uniform_(generator=generator)
            values.mul_(high - low).add_(low)
        case ("randint", low, high):
            values = torch.randint(low, high, (count,), device=device, generator=generator)
        case ("linspace", start, end):
            values = torch.linspace(start, end, count, dtype=torch.float64, device=device)
        case ("modular", step, start, modulus):
            values = torch.arange(count, device=device).remainder_(modulus).mul_(step % modulus)
            values.add_(start % modulus).remainder_(modulus)
        case ("cycle", *cycle):
            once = torch.tensor(cycle, dtype=torch.float64 if isinstance(cycle[0], float) else dtype).to(dtype)
            values = once.to(device).repeat(-(-count // len(cycle)))[:count].clone()
    return values.to(dtype)
