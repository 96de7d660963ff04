"""This module compares a random operator's draws with the baseline's, since it has no single right answer."""

import math
from collections.abc import Callable, Iterator

import torch

from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.checks.checker import Wrong

# The chance that an honest kernel fails, for each of the three comparisons of each tensor.
FALSE_ALARM = 1e-9
SAMPLES = 100_000
MOST_PAIRS_OF_CALLS = 500
# A chain may be a whole model. Its rounding errors add up too, and are taken to stay under this share of its values.
MOST_PAIRS_FOR_A_CHAIN = 32
CHAIN_ROUNDING = 2**-10

# Makes one call, and gives the tensors to compare by their labels.
Draw = Callable[[], dict[str, torch.Tensor]]


def check_distribution(kernel: Draw, baseline: Draw, *, is_chain: bool = False) -> None:
    """Runs two-sample Kolmogorov-Smirnov tests, whose bound holds for any distribution, discrete ones too.

    Most of a chain's answer is not random, so its draws are also compared with the baseline's element by element.
    """
    sizes = {label: tensor.numel() for label, tensor in baseline().items()}
    size = max(sizes.values(), default=0)
    if size == 0:
        return
    calls = 2 * min(
        math.ceil(SAMPLES / min(size, SAMPLES // 4)), MOST_PAIRS_FOR_A_CHAIN if is_chain else MOST_PAIRS_OF_CALLS
    )
    others = _sample(baseline, calls) if is_chain else [None] * len(sizes)
    for label, own, stock, other in zip(sizes, _sample(kernel, calls), _sample(baseline, calls), others, strict=True):
        # Two honest kernels may round one value differently, which would shift all of its mass.
        slack = (
            max(4 * torch.finfo(stock.dtype).eps, CHAIN_ROUNDING * is_chain)
            * float(stock.double().abs().nan_to_num(0, 0).max())
            if stock.is_floating_point()
            else 0
        )
        for (what, first), (_, second) in zip(_views(own.double(), other), _views(stock.double(), other), strict=True):
            if first.numel():
                distance, limit = _distance(first, second, slack), math.sqrt(math.log(4 / FALSE_ALARM) / first.numel())
                if distance > limit:
                    raise Wrong(
                        "distribution",
                        f"{what} of {label} are not distributed as the baseline's: over {first.numel():,} samples "
                        f"the Kolmogorov-Smirnov distance is {distance:.3g}, and the limit is {limit:.3g}",
                    )


def check_generator(kernel: Draw, generator: torch.Generator) -> None:
    """A caller gives a generator so that a draw can be repeated."""
    state, first = generator.get_state(), {label: tensor.clone() for label, tensor in kernel().items()}
    generator.set_state(state)
    for label, again in kernel().items():
        if not same_values(again, first[label]):
            raise Wrong("distribution", f"it ignores its generator: from one state of that, {label} differs each time")


def _sample(draw: Draw, calls: int) -> list[torch.Tensor]:
    """Returns a matrix for each tensor, with a row for each call. A large tensor gives only its two ends."""
    half = SAMPLES // 8

    def ends(flat: torch.Tensor) -> torch.Tensor:
        return flat.clone() if len(flat) <= 2 * half else torch.cat([flat[:half], flat[-half:]])

    rows = [[ends(tensor.flatten()) for tensor in draw().values()] for _ in range(calls)]
    return [torch.stack(column).cpu() for column in zip(*rows, strict=True)]


def _views(draws: torch.Tensor, other: torch.Tensor | None) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the named samples to compare. Differences are of disjoint pairs, which keeps the samples independent."""
    pairs = draws.shape[1] // 2 * 2
    yield "the values", draws
    yield "the changes from one call to the next", draws[::2] - draws[1::2]
    yield "the differences between neighbouring elements", draws[:, :pairs:2] - draws[:, 1:pairs:2]
    if other is not None:
        yield "the differences from other draws of the reference", draws - other.double()


def _distance(first: torch.Tensor, second: torch.Tensor, slack: float) -> float:
    one, other = (each.flatten().nan_to_num(math.inf).sort().values for each in (first, second))

    def lead(ahead: torch.Tensor, behind: torch.Tensor) -> float:
        counts = torch.searchsorted(ahead, ahead, right=True) - torch.searchsorted(behind, ahead + slack, right=True)
        return int(counts.max()) / len(ahead)

    return max(lead(one, other), lead(other, one))
