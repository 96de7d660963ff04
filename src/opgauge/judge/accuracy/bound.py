"""The error bound is the one rule for how far an element may be from the oracle. The manual gives the reasons."""

import math
from dataclasses import dataclass
from functools import cache

import torch

# Up to eight roundings in the output's dtype, of half a step each.
OUTPUT_STEPS = 4
# Enough for the worst honest order, a sequential sum, with a margin of several standard deviations.
ACCUMULATOR_STEPS = 2
TF32_EPS = 2**-10
TYPICAL_SAMPLE = 4096

Block = tuple[slice, ...]


@dataclass(frozen=True)
class Bound:
    """A bound gives the error allowed in each element of a floating-point tensor that is computed, not just moved."""

    dtype: torch.dtype
    typical: float
    terms: int
    # The sum of |term| behind each element, where the operator is a sum of products.
    magnitude: torch.Tensor | None
    # How far each element moves for a relative change in the inputs, where those are large or off centre.
    sensitivity: torch.Tensor | None = None
    # How far the typical size of each element's row is above `typical`, where rows differ.
    row_excess: torch.Tensor | None = None
    # Whether minus infinity must come out as itself, even from a reduction.
    keeps_minus_infinity: bool = False
    # Whether the operands of a float32 product may have been rounded to TF32.
    allows_tf32: bool = False
    # Where the inputs have a structure, rounding errors do not average out. They grow by this much more than they
    # would on random inputs, and their RMS says nothing. It is None for random inputs.
    coherence: float | None = None
    # With a structure, `typical` says nothing of what one element was cancelled from. Its terms may then have been
    # rounded once to the output's dtype, at up to this size, which is the largest output's.
    largest: float = 0.0
    # The whole allowance is multiplied by this.
    factor: float = 1.0

    @property
    def rounding(self) -> float:
        """The relative error that is allowed for intermediate results in the output's dtype."""
        # No honest kernel keeps intermediate results in 8 bits, and four such steps would pass nearly anything.
        steps = 1 if self.dtype.itemsize == 1 else OUTPUT_STEPS
        return steps * (TF32_EPS if self.allows_tf32 else torch.finfo(self.dtype).eps)

    @property
    def signal(self) -> float:
        """About how many allowances a typical element is."""
        return 1 / (2 * self.rounding * self.factor)

    def allowance(self, expected: torch.Tensor, block: Block) -> torch.Tensor:
        output = torch.finfo(self.dtype)
        accumulator = torch.finfo(torch.float64 if output.eps < 1e-10 else torch.float32)
        size, root = expected.abs(), math.sqrt(self.terms)
        coherence = self.coherence or 1
        magnitude = root * self.typical if self.magnitude is None else self.magnitude[block]
        if self.magnitude is not None and coherence != 1:
            magnitude = magnitude * coherence
        if self.sensitivity is not None:
            magnitude = magnitude + self.sensitivity[block] * coherence
        rounding, summing = self.rounding, ACCUMULATOR_STEPS * accumulator.eps
        # One subnormal step, or the accumulator's whole subnormal range, which GPUs may flush to zero.
        least = max(output.tiny * output.eps, accumulator.tiny)
        # rounding * (size + typical) + summing * (magnitude + root * size) + least, in few passes over memory.
        allowance = size.mul_(rounding + summing * root).add_(rounding * self.typical + least)
        # TF32 rounds every term, and those errors add up like a random walk.
        allowance.add_(magnitude, alpha=summing + (rounding / max(root, 1) if self.allows_tf32 else 0))
        for terms in (self.magnitude, self.sensitivity) if self.largest else ():
            if terms is not None:
                allowance.add_(terms[block].clamp_max(self.largest), alpha=output.eps)
        if self.row_excess is not None:
            allowance.add_(self.row_excess[block], alpha=rounding)
        if self.factor != 1:
            allowance.mul_(self.factor)
        # A sum of nothing is exactly zero.
        return allowance if self.magnitude is None else allowance.masked_fill_(self.magnitude[block] == 0, 0)


def typical_size(expected: torch.Tensor) -> float:
    """Returns the median size of the finite, nonzero elements, which is what a cancelled element was made from."""
    if expected.numel() > TYPICAL_SAMPLE:
        expected = expected.take(_random_numbers(expected.device) % expected.numel())
    sizes = expected.cpu().abs().flatten()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if sizes.numel() else 0.0


def row_excess(expected: torch.Tensor, typical: float) -> torch.Tensor:
    medians = expected.abs().nan_to_num(0, 0).median(-1, keepdim=True).values
    return (medians - typical).clamp_min(0).expand_as(expected)


@cache
def _random_numbers(device: torch.device) -> torch.Tensor:
    return torch.randint(2**62, (TYPICAL_SAMPLE,), generator=torch.Generator().manual_seed(0)).to(device)
