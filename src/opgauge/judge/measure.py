"""Times a kernel beside its baseline and its floor. It takes samples; `stats` reads them."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

from opgauge.judge.layout import distinct_elements, shares_memory
from opgauge.judge.reference import Reference
from opgauge.runtimes.runtime import Runtime, Work

# The fewest that give a 95% interval for a median.
MIN_ROUNDS = 6
MAX_ROUNDS = 24
BUDGET_S = 0.1


def take_samples(
    reference: Reference, kernel: Callable[..., Any], runtime: Runtime, heartbeat: Callable[[], None]
) -> tuple[dict[str, list[float]], str | None]:
    """The samples of each side, and any caveat about them."""
    read, written = traffic(reference)
    floor = runtime.stream(read + written, reads=read > 0)
    stock = {"baseline": reference.operator.baseline} if reference.operator.is_stock else {}
    rivals = {name: _preparer(reference, function, runtime) for name, function in (stock | {"kernel": kernel}).items()}
    sides = rivals | {"floor": lambda: floor}
    stopwatches = {name: runtime.stopwatch() for name in sides}

    def one_round(order: list[str]) -> dict[str, float]:
        times = {}
        for name in order:
            heartbeat()
            times[name] = stopwatches[name].time(sides[name])
        return times

    one_round(list(sides))
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + BUDGET_S
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and time.monotonic() < deadline):
        # Neither side always runs in the other's wake.
        rounds.append(one_round([*reversed(rivals), "floor"] if len(rounds) % 2 else list(sides)))
    caveats = [f"the {name} {stopwatch.caveat}" for name, stopwatch in stopwatches.items() if stopwatch.caveat]
    return {name: [times[name] for times in rounds] for name in sides}, "; ".join(caveats) or None


def traffic(reference: Reference) -> tuple[int, int]:
    """The fewest bytes read and written: each input element once, and each output element once."""
    call, operator = reference.baseline.call, reference.operator
    partly_read = operator.rule.read_bytes(operator.bind(call.positional, call.keyword))
    sizes = [distinct_elements(tensor) * tensor.element_size() for tensor in call.tensors]
    outputs = [reference.baseline.outputs[position] for position in reference.outputs]
    fresh = [each for each in outputs if not any(shares_memory(each, storage) for storage in call.storages)]
    if not fresh and not reference.written:
        return 0, 0
    originals = reference.inputs.originals
    read = sum(partly_read.get(each.parameter, size) for each, size in zip(originals, sizes, strict=True))
    return read, sum(each.nbytes for each in fresh) + sum(sizes[position] for position in reference.written)


def _preparer(reference: Reference, function: Callable[..., Any], runtime: Runtime) -> Callable[[], Work]:
    """An operator that writes its arguments gets new ones for each call, outside the timed span."""

    def stage() -> Work:
        call = reference.inputs.copy()
        return runtime.stage(function, call.positional, call.keyword)

    return stage if reference.written else cache(stage)
