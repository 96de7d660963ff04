"""Probes are extra calls that keep a kernel's own faults from hiding behind an imprecise baseline.

A baseline that keeps a long running sum in bfloat16 is so far off that a kernel could also round its inputs to 8 bits,
or drop some terms, and look no worse. The baseline's error goes away when the sums are short or exact, and so does
that of an honest kernel. Other errors stay. So a kernel that needs the baseline-relative tolerance is called again on
such inputs, and there it must meet the bound.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from opgauge.judge.checks.checker import Checker, Wrong
from opgauge.judge.inputs.inputs import Input, Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.reference.reference import Effects, Reference, make_reference
from opgauge.ops.domains import Signed
from opgauge.ops.rule import Accuracy
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import Phase

# An input is thinned by this factor at a time, until the baseline is precise or too few of its elements are left.
THINNING = 16
FEWEST_LEFT = 16
MOST_THINNED_INPUTS = 3
# The share of the bound that the baseline must meet on a probe, so that another order of summation has room.
MARGIN = 0.5
# A kernel fails only if it misses the bound on one draw for each of these shares of the density. A small output can
# be far off by chance once, but not again and again with fewer terms.
DRAWS = (1, 1, 1 / 4, 1 / 4)


@dataclass(frozen=True)
class _Probe:
    """One way to make the inputs easy: `thinned` is mostly zeros, and with `signs` every other value is 1 or -1."""

    thinned: Input
    density: float
    signs: bool

    def __str__(self) -> str:
        parts = ["inputs of 1 and -1"] if self.signs else []
        if self.density < 1:
            parts.append(f"one nonzero element in {1 / self.density:,.0f} of `{self.thinned.label}`")
        return " and ".join(parts)

    def draw(self, inputs: Inputs, turn: int) -> Inputs:
        def values(original: Input) -> torch.Tensor:
            storage = original.storage
            if not _is_free(original):
                return storage
            # PyTorch has next to no arithmetic in 8-bit floats.
            wide = storage.float() if storage.element_size() == 1 else storage
            if original.label == self.thinned.label:
                generator = torch.Generator(storage.device).manual_seed(turn)
                chances = torch.rand(len(storage), device=storage.device, generator=generator)
                wide = wide.where(chances < self.density * DRAWS[turn], 0)
            return (wide.sign() if self.signs else wide).to(storage.dtype)

        return inputs.renewed(turn).with_values(values)


@dataclass(frozen=True, kw_only=True)
class Probing:
    """The probes of one tensor, named by `label`, on which a kernel needed the baseline-relative tolerance."""

    reference: Reference
    label: str
    tolerance: float
    call_kernel: Callable[[Inputs], Effects]
    progress: Progress

    def run(self) -> dict[str, str]:
        """Returns the warnings of a pass, or raises Wrong if the kernel misses the bound where the baseline meets it.

        Sparse inputs show values that were rounded too coarsely. Inputs of 1 and -1 show terms that were dropped.
        """
        warnings: dict[str, str] = {}
        for signs in (False, True) if self.reference.operator.rule.accuracy is Accuracy.SUM else (False,):
            passes = (checker for probe in self._probes(signs) if (checker := self._passed(probe)))
            if checker := next(passes, None):
                warnings |= checker.warnings
        return warnings

    def _probes(self, signs: bool) -> Iterator[_Probe]:
        """Yields the densest probes first, since they leave a fault the least room to hide."""
        free = sorted(filter(_is_free, self.reference.inputs.originals), key=lambda each: -len(each.storage))
        if signs and free:
            yield _Probe(free[0], 1, signs)
        for original in free[:MOST_THINNED_INPUTS]:
            factor = THINNING
            while len(original.storage) >= factor * FEWEST_LEFT:
                yield _Probe(original, 1 / factor, signs)
                factor *= THINNING

    def _passed(self, probe: _Probe) -> Checker | None:
        """Returns the checker that the kernel passed, or None if the baseline is not precise on this probe either."""
        failures = []
        for turn in range(len(DRAWS)):
            if (reference := self._precise_reference(probe, turn)) is None:
                return None
            effects = self.call_kernel(reference.inputs)
            checker = Checker(reference, strict=True, tolerance=self.tolerance)
            try:
                with self.progress.during(Phase.COMPARE), torch.no_grad():
                    checker.check_tensor(effects, self.label)
                return checker
            except Wrong as wrong:
                # Its traceback would keep this draw's tensors alive.
                failures.append(wrong.with_traceback(None))
        first = failures[0]
        message = f"its error is not like the baseline's: with {probe} the baseline meets the bound, but {first}"
        raise Wrong(first.check, message, first.worst)

    def _precise_reference(self, probe: _Probe, turn: int) -> Reference | None:
        with self.progress.during(Phase.COMPARE), suppress(Unjudgeable, Wrong):
            reference = make_reference(self.reference.operator, probe.draw(self.reference.inputs, turn))
            checker = Checker(reference, strict=True, tolerance=MARGIN * min(self.tolerance, 1))
            checker.check_tensor(reference.baseline, self.label)
            return reference
        return None


def _is_free(original: Input) -> bool:
    """Says whether any floats at all are valid in this argument."""
    is_drawn_freely = isinstance(original.domain, Signed) and original.spec.values is None and not original.spec.dist
    return is_drawn_freely and original.storage.is_floating_point()
