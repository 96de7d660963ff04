"""Other values for a tensor argument, for each turn of a measurement. The same turn always gives the same values."""

import random
from dataclasses import replace
from functools import cached_property

import torch
from msgspec import structs

from opgauge.judge.inputs.values import Variation, draw_storage
from opgauge.ops.domains import Derived, Domain, Given, Index, Signed
from opgauge.records.arguments import TensorSpec

# A tensor with fewer elements has too few rotations to give each timed call its own.
LEAST_ROTATED = 4096
# A prime that is larger than any tensor, so that its multiples reach every rotation before one comes again.
ROTATION_STEP = 1_000_000_000_039
TURNS_DRAWN_AT_ONCE = 32


class Renewal:
    """The source of one tensor's values in each turn.

    A large tensor is rotated, by another distance in each turn, since that is quicker than a draw. Where signs are
    free, the part that wraps round is negated, so that even the sum changes. Any other tensor is drawn again.

    With `as_views`, it holds the tensor and its negation end to end, so that a turn is a view and costs no launch.
    """

    def __init__(
        self, spec: TensorSpec, domain: Domain, storage: torch.Tensor, variation: Variation, seed: str, as_views: bool
    ) -> None:
        self._spec, self._domain, self._storage, self._variation, self._seed = spec, domain, storage, variation, seed
        self._as_views, self._count = as_views, storage.numel()
        self._is_fixed = spec.is_fixed or isinstance(domain, Derived | Given)
        is_signed = isinstance(domain, Signed) and not spec.dist
        self._negates = is_signed and storage.is_floating_point() and storage.element_size() > 1
        self._drawn: tuple[int, tuple[torch.Tensor, ...]] = (-1, ())

    def storage(self, turn: int) -> torch.Tensor:
        count = self._count
        if self._is_fixed:
            return self._storage
        if count < LEAST_ROTATED or not self._domain.is_elementwise:
            return self._draw(turn)
        cut = 1 + (self._first_cut + turn * ROTATION_STEP) % (count - 1)
        if self._as_views:
            return self._ring[cut : cut + count]
        return self._joined(self._storage[cut:], self._storage[:cut])

    def _draw(self, turn: int) -> torch.Tensor:
        spec, domain, variation, device = self._spec, self._domain, self._variation, self._storage.device
        if not self._is_alike_throughout:
            return draw_storage(spec, domain, variation, f"{self._seed} turn {turn}", device)
        batch, at = divmod(turn, TURNS_DRAWN_AT_ONCE)
        if self._drawn[0] != batch:
            rows = structs.replace(spec, shape=(TURNS_DRAWN_AT_ONCE * self._count,), stride=None, offset=0)
            drawn = draw_storage(rows, domain, replace(variation, offset=0), f"{self._seed} turns {batch}", device)
            self._drawn = batch, drawn.split(self._count)
        return self._drawn[1][at] if self._as_views else self._drawn[1][at].clone()

    def _joined(self, first: torch.Tensor, wrapped: torch.Tensor) -> torch.Tensor:
        joined = torch.cat([first, wrapped])
        if self._negates:
            joined[len(first) :].neg_()
        return joined

    @cached_property
    def _is_alike_throughout(self) -> bool:
        """Whether any stretch of a longer draw is as good as a draw of its own."""
        spec, domain = self._spec, self._domain
        has_structure = spec.dist or spec.fill or domain.planted or self._variation.planted or isinstance(domain, Index)
        return self._count > 0 and domain.is_elementwise and not has_structure

    @cached_property
    def _first_cut(self) -> int:
        return random.Random(self._seed).randrange(self._count)

    @cached_property
    def _ring(self) -> torch.Tensor:
        return self._joined(self._storage, self._storage)
