"""The checks that only a chain of operators gets, as a definition's reference is."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from opgauge.judge.accuracy.compare import Error, Target, measure_error
from opgauge.judge.accuracy.dithering import STEPS, Dithering, Spread, attention_in_steps
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.records.errors import Unjudgeable

# The runs come in pairs with opposite noise. One pair covers plain rounding, and a rare flip may take many.
MOST_PAIRS = 16
# After this many pairs, more of them cannot save a large tensor that is wrong in many places.
FEWEST_PAIRS = 2
LARGE = 4096
# Nor can they save one that is this many allowances off, where the chain makes no choice that could flip.
FAR_OFF = 32
# As shares of the largest input: an answer that is only float64's noise, and 16 steps of float32.
VANISHED = 1e-14
CANCELLED = 2**-19
# A larger input, such as a mask, says nothing of the terms.
LARGEST_TERM = 16
# An output that changes by less than this share of itself between two draws hardly depends on its inputs.
HARDLY = 0.01

_Pick = Callable[[Effects], Tensor]


class DitheredRuns:
    """The dithered runs of one reference. They are made only as a kernel needs them, and all its tensors share them."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._pairs, self._may_flip = reference, 0, False
        self._outputs = {at: Spread(target) for at, target in reference.outputs.items()}
        self._written = {at: Spread(target) for at, target in reference.written.items()}
        self._add(reference.baseline)

    def judged(self, actual: Tensor, label: str, usual: Error, factor: float) -> tuple[Target, Error]:
        """The loosest target for a tensor that misses the usual bound by `usual`, and its error against that."""
        spreads = (*self._outputs.values(), *self._written.values())
        spread = next(each for each in spreads if each.target.label == label)
        if _has_blown_up(actual, spread.target, usual):
            # No allowance covers that, and a long chain is slow to dither.
            return spread.target.scaled(factor), usual
        if (cancelled := self._cancelled(spread.target)) is not None:
            target = cancelled.scaled(factor)
            if (error := measure_error(actual, target)).is_within_bound:
                return target, error
        while True:
            if self._pairs:
                target, error = spread.judged(actual, usual, factor)
                is_hopeless = actual.numel() >= LARGE and not 0 < error.beyond < actual.numel() / 4
                is_hopeless |= not self._may_flip and error.factor > FAR_OFF
                if error.is_within_bound or self._pairs >= (FEWEST_PAIRS if is_hopeless else MOST_PAIRS):
                    return target, error
            for sign in (1, -1):
                self._run(Dithering(self._pairs, sign))
            self._pairs += 1

    def _cancelled(self, target: Target) -> Target | None:
        """For an answer that is zero throughout, a target that allows for terms of the inputs' size that cancel."""
        if target.bound is None or target.oracle.is_complex():
            return None
        inputs = self._reference.inputs
        floats = (each.storage[:LARGE].float() for each in inputs.originals if each.spec.dtype.is_float)
        size = max((float(each.abs().nan_to_num(0).max()) for each in floats if len(each)), default=0)
        size = min(size, LARGEST_TERM)
        # A recorded case's answer may really be that small, so there it must be exactly zero.
        if float(torch.linalg.vector_norm(target.oracle, math.inf)) > size * VANISHED * inputs.variation.is_edge:
            return None
        return replace(target, spread=target.oracle.new_tensor(size * CANCELLED).expand(target.oracle.shape))

    def _run(self, dithering: Dithering) -> None:
        call = self._reference.inputs.copy()
        # A kernel's own steps round in float32, however the reference is written.
        for storage in (each for each in call.storages if each.dtype in (torch.float32, torch.float64)):
            if not torch.equal(storage, storage.round()):
                storage.copy_(dithering.nudged(storage, STEPS * torch.finfo(storage.dtype).eps))
        try:
            with attention_in_steps(), dithering:
                returned = call.run(self._reference.operator.baseline)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError, IndexError, Unjudgeable):
            # The reference may check a value that the noise has moved out of range.
            self._may_flip = True
            return
        self._may_flip |= dithering.has_seen_a_choice
        self._add(Effects.of(call, returned))

    def _add(self, effects: Effects) -> None:
        for at, spread in self._outputs.items():
            spread.add(effects.outputs[at])
        for at, spread in self._written.items():
            spread.add(effects.call.tensors[at])


def _has_blown_up(actual: Tensor, target: Target, usual: Error) -> bool:
    """Whether it has NaN or an infinity where the oracle has a number."""
    if target.bound is None or usual.worst < math.inf:
        return False
    return bool((target.oracle.isfinite() & ~actual.to(target.oracle.dtype).isfinite()).any())


def weak_dependence(reference: Reference) -> str | None:
    """A warning, if the reference gives nearly the same outputs for other inputs, so that a constant might pass."""
    if reference.is_random or not reference.outputs or not reference.inputs.originals:
        return None
    call = reference.inputs.redrawn().copy()
    others, shares = Effects.of(call, call.run(reference.operator.baseline)).outputs, []
    returned = len(others) - len(reference.operator.last_output_names)
    for at in (each for each in reference.outputs if each < returned):
        first, second = reference.baseline.outputs[at], others[at]
        if first.shape != second.shape or not first.numel():
            return None
        first, second = (each.flatten()[: 2**22].double().nan_to_num(0, 0, 0) for each in (first, second))
        size, change = (float(torch.linalg.vector_norm(each)) for each in (first, first - second))
        shares.append(change / size if size else math.inf if change else 0.0)
    if not shares or max(shares) >= HARDLY:
        return None
    extent = f"changes by only {max(shares):.1e} of its size" if max(shares) else "does not change at all"
    return f"the reference's output hardly depends on its input: with other inputs, it {extent}"
