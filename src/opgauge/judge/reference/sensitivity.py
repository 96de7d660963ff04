"""Measures how far the oracle's answer moves when its inputs are nudged, which is how far rounding can move it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.records.errors import Unjudgeable

# A relative change that stays within one period of the sine of a huge number.
SLIGHT = 1e-9
# One of about float32's rounding, which shows what is lost at second order, as in the variance of equal values.
ROUNDING = 1e-6
# A prime, so that the directions do not repeat in step with any row.
POOL = 400_009

# Gives the direction in which each element of a storage is nudged. The number tells the call's tensors apart.
Directions = Callable[[Tensor, int], Tensor]


def _random(draw: int, storage: Tensor, position: int) -> Tensor:
    """Drawing them anew would take longer than most oracles, so they come from a pool."""
    pool, count = _pool(storage.device), len(storage)
    start = (len(_NUDGES) * position + draw) * 7919 % len(pool)
    return (pool if start + count <= len(pool) else pool.repeat(count // len(pool) + 2))[start : start + count]


@cache
def _pool(device: torch.device) -> Tensor:
    return torch.randn(POOL, generator=torch.Generator().manual_seed(0)).double().to(device)


_NUDGES: list[tuple[float, Directions]] = [
    *((size, partial(_random, draw)) for draw, size in enumerate([SLIGHT] * 3 + [ROUNDING] * 3)),
    # All upwards at once. In a sum that cancels, this finds the size of the terms, which random nudges average out.
    (SLIGHT, lambda storage, _: storage.sign()),
]


def measure_sensitivity(
    answers: dict[int, Tensor], inputs: Inputs, ask_oracle: Callable[[Call], list[Any]], *, both_ways: bool
) -> dict[int, Tensor]:
    """How far each element moves, at most, for each unit of relative change in the inputs.

    `both_ways` takes the lesser move of a nudge and its opposite. An input that lies exactly on a jump, as 2.5 does
    for `round`, then earns no allowance.
    """

    def moves(size: float, directions: Directions) -> dict[int, Tensor]:
        call = inputs.wide_copy()
        for position, storage in enumerate(call.storages):
            if storage.is_floating_point():
                storage *= directions(storage, position) * size + 1
        nudged = ask_oracle(call)
        same = (at for at, answer in answers.items() if nudged[at].shape == answer.shape)
        return {at: (nudged[at] - answers[at]).abs().nan_to_num(0, 0) / abs(size) for at in same}

    largest = {at: torch.zeros_like(answer) for at, answer in answers.items()}
    for size, directions in _NUDGES if answers else ():
        # A float that describes the call, such as a scale of exactly 1, may not bear any change.
        with suppress(Unjudgeable):
            moved = moves(size, directions)
            opposite = moves(-size, directions) if both_ways else moved
            for at in moved.keys() & opposite.keys():
                largest[at] = largest[at].maximum(moved[at].minimum(opposite[at]))
    return largest
