"""Draws values that depend on each other, such as distinct indices, offsets and sorted boundaries."""

import math

import torch

from opgauge.ops.domains import Coordinates, Counts, DistinctIndex, Domain, GroupEnds, Offsets, Sorted
from opgauge.records.arguments import TensorSpec, contiguous_strides
from opgauge.records.errors import Unjudgeable


def draw_positions(spec: TensorSpec, domain: Domain, generator: torch.Generator) -> torch.Tensor:
    """In the tensor's own shape."""
    device = generator.device

    def below(size: int, count: int) -> torch.Tensor:
        return torch.randint(size, (count,), device=device, generator=generator)

    def distinct(size: int, count: int, lines: int = 1) -> torch.Tensor:
        if count > size:
            raise Unjudgeable(f"it needs {count} distinct indices below {size}")
        return torch.rand(lines, size, device=device, generator=generator).topk(count).indices

    if isinstance(domain, Sorted):
        values = torch.randn(spec.shape or (1,), device=device, generator=generator)
        values = values if spec.dtype.is_float else values * 4 if spec.dtype.name.startswith("i") else values.abs() * 4
        values[..., ::2].round_()
        return values.sort().values.view(spec.shape)
    if isinstance(domain, Counts):
        return below(spec.numel, domain.total).bincount(minlength=spec.numel).view(spec.shape)
    if isinstance(domain, Offsets):
        starts = below(domain.total + 1, spec.numel).sort().values
        starts[0] = 0
        starts[2:3] = starts[1 : min(2, spec.numel - 1)]
        return starts.index_fill_(0, starts.new_tensor([-1]), domain.total) if domain.closed else starts
    if isinstance(domain, GroupEnds):
        has_empty = spec.numel >= 3
        cuts = below(domain.total // domain.unit + 1, spec.numel - 1 - has_empty).sort().values * domain.unit
        if has_empty:
            # A group's start, taken twice, puts an empty group before it. The group of a random item is not empty.
            starts = torch.cat([cuts.new_zeros(1), cuts])
            start = starts[torch.searchsorted(cuts, below(max(domain.total, 1), 1), right=True)]
            cuts = torch.cat([cuts, start]).sort().values
        return torch.cat([cuts, cuts.new_tensor([domain.total])]).view(spec.shape)
    assert isinstance(domain, Coordinates | DistinctIndex)
    if domain.axis is None:
        assert isinstance(domain, DistinctIndex)
        return distinct(domain.size, spec.numel).view(spec.shape)
    others = list(spec.shape or (1,))
    along = others.pop(domain.axis)
    if isinstance(domain, DistinctIndex):
        lines = distinct(domain.size, along, math.prod(others))
    else:
        flat = (distinct if domain.distinct else below)(math.prod(domain.shape), math.prod(others))
        steps, sizes = (flat.new_tensor(each) for each in (contiguous_strides(domain.shape), domain.shape))
        lines = flat.view(-1, 1) // steps % sizes
    return lines.view(*others, along).movedim(-1, domain.axis).reshape(spec.shape)
