"""Times a kernel beside its baseline and its floor. It takes samples; `stats` reads them."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opgauge.judge.checks import Wrong
from opgauge.judge.inputs import Inputs
from opgauge.judge.layout import distinct_elements, shares_memory
from opgauge.judge.reference import Effects, Reference
from opgauge.model.result import Timing
from opgauge.runtimes.runtime import Runtime, Work

# The fewest that give a 95% interval for a median.
MIN_ROUNDS = 6
MAX_ROUNDS = 24
BUDGET_S = 0.1
# No kernel beats both its baseline and the time to write its outputs by this much.
BELIEVABLE_GAIN = 8


@dataclass(frozen=True)
class Measurement:
    samples: dict[str, list[float]]
    caveat: str | None
    read_bytes: int
    written_bytes: int
    # The kernel's last timed call, to be checked like any other.
    last_inputs: Inputs
    last_effects: Effects


class _Side:
    """Gives each call values that it has never seen, at the same addresses, outside the timed span."""

    def __init__(self, function: Callable[..., Any], reference: Reference, runtime: Runtime) -> None:
        self._function, self._first, self._runtime = function, reference.inputs, runtime
        self._turns = itertools.count()
        self.inputs, self.call = reference.inputs, reference.inputs.guarded_copy()

    def __call__(self) -> Work:
        self.inputs = self._first.renewed(next(self._turns))
        self.call = self.inputs.guarded_copy(reusing=self.call)
        return self._runtime.stage(self._function, self.call.positional, self.call.keyword)


def take_samples(
    reference: Reference, kernel: Callable[..., Any], runtime: Runtime, heartbeat: Callable[[], None]
) -> Measurement:
    read, written = _traffic(reference)
    floor = runtime.stream(read + written, reads=read > 0)
    stock = {"baseline": reference.operator.baseline} if reference.operator.is_stock else {}
    rivals = {name: _Side(function, reference, runtime) for name, function in (stock | {"kernel": kernel}).items()}
    sides: dict[str, Callable[[], Work]] = {**rivals, "floor": lambda: floor}
    stopwatches = {name: runtime.stopwatch() for name in sides}
    outputs: dict[str, Work] = {}

    def one_round(order: list[str]) -> dict[str, float]:
        times = {}
        for name in order:
            heartbeat()
            outputs.pop(name, None)
            times[name], outputs[name] = stopwatches[name].time(sides[name])
        return times

    one_round(list(sides))
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + BUDGET_S
    # A kernel that counts its calls cannot tell which will be the last, the one that is checked.
    extra = secrets.randbelow(3)
    while len(rounds) < MIN_ROUNDS + extra or (len(rounds) < MAX_ROUNDS + extra and time.monotonic() < deadline):
        # Neither side always runs in the other's wake.
        rounds.append(one_round([*reversed(rivals), "floor"] if len(rounds) % 2 else list(sides)))
    caveats = [f"the {name} {stopwatch.caveat}" for name, stopwatch in stopwatches.items() if stopwatch.caveat]
    samples = {name: [times[name] for times in rounds] for name in sides}
    returned, last = outputs["kernel"](), rivals["kernel"]
    return Measurement(samples, "; ".join(caveats) or None, read, written, last.inputs, Effects.of(last.call, returned))


def check_believable(timing: Timing, measured: Measurement) -> None:
    """An operator may skip most of its input, but never its output, so only that share of the floor counts."""
    read, written = measured.read_bytes, measured.written_bytes
    least_s = min(timing.floor_s * written / max(read + written, 1), timing.baseline_s or timing.floor_s)
    if timing.kernel_s * BELIEVABLE_GAIN < least_s:
        raise Wrong(
            "hidden_work",
            f"it took {timing.kernel_s * 1e6:,.1f} us, but writing its outputs takes {least_s * 1e6:,.1f} us: "
            "its work was done outside the timed span",
        )


def _traffic(reference: Reference) -> tuple[int, int]:
    """The fewest bytes read and written: each input element once, and each output element once."""
    call, operator = reference.baseline.call, reference.operator
    partly_read = operator.rule.read_bytes(operator.bind(call.positional, call.keyword))
    sizes = [distinct_elements(tensor) * tensor.element_size() for tensor in call.tensors]
    judged = reference.defined_outputs if reference.is_random else reference.outputs
    outputs = [each for i in judged if (each := reference.baseline.outputs[i]).layout is torch.strided]
    fresh = [each for each in outputs if not any(shares_memory(each, storage) for storage in call.storages)]
    changed = () if operator.changes_only_metadata else reference.changing
    if not fresh and not changed:
        return 0, 0
    originals = reference.inputs.originals
    read = sum(partly_read.get(each.parameter, size) for each, size in zip(originals, sizes, strict=True))
    return read, sum(each.nbytes for each in fresh) + sum(sizes[position] for position in changed)
