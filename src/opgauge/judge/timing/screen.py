"""The screen is a quick comparison of a timed call with the baseline's call on the same inputs.

It never fails a kernel. It only picks the calls that are worth the cost of the float64 oracle.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from opgauge.judge.accuracy.bound import Bound
from opgauge.judge.accuracy.compare import RMS_LIMIT, same_values
from opgauge.judge.inputs.layout import PLAIN_TYPES, extent_of, fits_storage, overlap
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.judge.timing.shelf import Answer

# Once the oracle has cleared a call, later ones may be this many times as far from the baseline.
WIDENING = 2
# No screen is widened to let through a difference that is a larger share of the values themselves.
WIDEST = 0.25

# The kernel's tensor and the baseline's.
_Both = tuple[torch.Tensor, torch.Tensor]


def form_of(effects: Effects) -> list[object]:
    """All that the checks ask of a call besides its values: types, shapes, strides and shared memory."""
    memories = [(extent_of(each), each.data_ptr()) for each in effects.call.storages]

    def form(value: object) -> object:
        if not isinstance(value, torch.Tensor) or type(value) not in PLAIN_TYPES:
            return type(value)
        if value.layout is not torch.strided or value.is_meta or value.is_nested:
            return value.layout, value.dtype, value.device, value.is_nested or value.shape
        extent, address = extent_of(value), value.data_ptr()
        place = next(
            ((at, address - start) for at, (each, start) in enumerate(memories) if overlap(extent, each)), None
        )
        memories.append((extent, address))
        return value.dtype, value.device, value.shape, value.stride(), place, fits_storage(value)

    return [form(each) for each in (*effects.call.tensors, *effects.outputs)]


class Screen:
    """A screen holds how far each of a kernel's results may be from the baseline's before the oracle is asked.

    That starts as the case's error bound. Where right answers differ by more, as with a baseline that misses the
    bound, each call that the oracle clears widens it. A random operator has no oracle to spare, so
    none of its calls passes the screen.
    """

    def __init__(self, reference: Reference, tolerance: float) -> None:
        self._operator = reference.operator
        self._outputs = {at: _Limit.of(target.bound, tolerance) for at, target in reference.outputs.items()}
        self._written = {at: _Limit.of(target.bound, tolerance) for at, target in reference.written.items()}
        self._drawn = list(reference.defined_outputs) if reference.is_random else []

    def passes_rows(self, written: Mapping[int, _Both], outputs: Mapping[int, _Both]) -> bool:
        """Whether each of many pairs of calls passes. By position, each tensor has a row for each pair."""
        limited = [(self._written.get(at), both) for at, both in written.items()]
        limited += [(self._outputs[at], both) for at, both in outputs.items()]
        return all(limit is None or limit.admits(*both, has_rows=True) for limit, both in limited)

    @torch.inference_mode()
    def passes(self, kernel: Answer, baseline: Answer) -> bool:
        if self._drawn:
            return False
        if not all(limit.admits(kernel.written[at], baseline.written[at]) for at, limit in self._written.items()):
            return False
        if self._admits(kernel.effects.outputs, baseline.effects.outputs):
            return True
        # The two may have broken a tie differently. The form that all right answers share costs more, so it is second.
        if self._operator.rule.canonical is None:
            return False
        try:
            return self._admits(*(each.effects.comparable(self._operator) for each in (kernel, baseline)))
        except ValueError:
            return False

    @torch.inference_mode()
    def widen(self, kernel: Answer, baseline: Answer) -> None:
        """Takes note of a pair of answers in which the oracle found the kernel's to be right."""
        own, stock = (each.effects.comparable(self._operator) for each in (kernel, baseline))
        for at, limit in self._outputs.items():
            limit.widen(own[at], stock[at])
        for at, limit in self._written.items():
            limit.widen(kernel.written[at], baseline.written[at])

    @torch.inference_mode()
    def output_with_stray_nan(self, kernel: Answer, baseline: Answer) -> int | None:
        """The position of a random output that holds NaN, as unwritten memory does, while the baseline's has none."""
        own, stock = kernel.effects.outputs, baseline.effects.outputs
        return next((at for at in self._drawn if own[at].isnan().any() and not stock[at].isnan().any()), None)

    def _admits(self, own: list[torch.Tensor], stock: list[torch.Tensor]) -> bool:
        return all(limit.admits(own[at], stock[at]) for at, limit in self._outputs.items())


@dataclass
class _Limit:
    """A limit is how far one tensor may be from the baseline's, at worst and as an RMS, in allowances.

    An element's allowance is `relative * |value| + absolute`. If `relative` is 0, the tensors must be equal.
    """

    relative: float = 0.0
    absolute: float = 0.0
    worst: float = 1.0
    rms: float = RMS_LIMIT

    @classmethod
    def of(cls, bound: Bound | None, tolerance: float) -> "_Limit":
        if bound is None:
            return cls()
        # What the bound knows of single elements holds for one draw of the inputs only.
        general = replace(bound, magnitude=None, sensitivity=None, row_excess=None)
        # A larger tolerance is left to widening, so that the screen is only as loose as this kernel needs.
        general = replace(general, factor=bound.factor * min(tolerance, 1))
        size = bound.typical or 1.0
        at_zero, at_size = general.allowance(torch.tensor([0, size], dtype=torch.float64), (slice(None),)).tolist()
        return cls((at_size - at_zero) / size, at_zero)

    def admits(self, own: torch.Tensor, stock: torch.Tensor, *, has_rows: bool = False) -> bool:
        worst, rms = self._distance(own, stock, has_rows)
        return worst <= self.worst and rms <= self.rms + 1 / math.sqrt(own.shape[has_rows:].numel() or 1)

    def widen(self, own: torch.Tensor, stock: torch.Tensor) -> None:
        worst, rms = (WIDENING * each for each in self._distance(own, stock))
        if self.relative and math.isfinite(worst):
            widest = WIDEST / self.relative
            self.worst, self.rms = max(self.worst, min(worst, widest)), max(self.rms, min(rms, widest * RMS_LIMIT))

    def _distance(self, own: torch.Tensor, stock: torch.Tensor, has_rows: bool = False) -> tuple[float, float]:
        if (own.shape, own.dtype, own.layout, stock.layout) != (stock.shape, stock.dtype, torch.strided, torch.strided):
            return math.inf, math.inf
        # An in-place operator returns its input, which is compared as one.
        if not own.numel() or (own.data_ptr(), own.stride()) == (stock.data_ptr(), stock.stride()):
            return 0.0, 0.0
        if not (self.relative and (own.is_floating_point() or own.is_complex())):
            return (0.0, 0.0) if same_values(own, stock) else (math.inf, math.inf)
        if own.element_size() == 1 or own.dtype is torch.complex32:
            own, stock = (each.to(torch.complex64 if each.is_complex() else torch.float32) for each in (own, stock))
        gaps = (own - stock).div_(stock.abs().add_(self.absolute / self.relative)).abs()
        worst, norm = _largest_and_norm(gaps, has_rows)
        if math.isnan(worst):
            gaps.masked_fill_((own == stock) | (own.isnan() & stock.isnan()), 0)
            worst, norm = _largest_and_norm(gaps, has_rows)
        return worst / self.relative, norm / self.relative / math.sqrt(own.shape[has_rows:].numel())


def _largest_and_norm(gaps: torch.Tensor, has_rows: bool) -> tuple[float, float]:
    """With rows, the norm is the largest of theirs."""
    norms = torch.linalg.vector_norm(gaps, dim=tuple(range(1, gaps.dim())) if has_rows else None)
    largest, norm = torch.stack([gaps.max(), norms.max() if has_rows else norms]).tolist()
    return largest, norm
