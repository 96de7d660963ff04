"""Times a step in two set-ups, taking turns so that drift affects both alike."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from opgauge import stats

SetUp = Callable[[], AbstractContextManager[object]]

# Compilers, cuDNN and CUDA graphs each need a run or two before a step takes its usual time.
WARM_UP_STEPS = 4
# A sample is several steps in a row, since on a GPU the host runs ahead from one into the next.
SAMPLE_S = 0.02
LEAST_STEPS = {"cpu": 1, "cuda": 3}
ROUNDS = stats.LOOKS[:3]
# A smaller gain is not worth a kernel.
LEAST_SPEEDUP = 1.002


class Comparison(NamedTuple):
    """The median time of a step in each set-up, and whether the second is surely quicker."""

    before_s: float
    after_s: float
    is_quicker: bool


class StepTimer:
    """Times steps on one device by the host's clock."""

    def __init__(self, step: Callable[[], object], device: str) -> None:
        self._step, self._device = step, device

    def warmed_up(self) -> float:
        """Warms the step up as things are now installed, and gives a rough time of it."""
        return min(self.sample(1) for _ in range(WARM_UP_STEPS))

    def compare(self, before: SetUp, after: SetUp) -> Comparison:
        """Both must have been warmed up."""
        with before():
            steps = max(LEAST_STEPS[self._device], math.ceil(SAMPLE_S / self.sample(1)))
        times: tuple[list[float], list[float]] = [], []
        for rounds in ROUNDS:
            while len(times[0]) < rounds:
                for side in (0, 1) if len(times[0]) % 2 else (1, 0):
                    with (before, after)[side]():
                        self.sample(1)
                        times[side].append(self.sample(steps))
            speedup = stats.speedup(*times)
            if speedup.low > 1 or speedup.high < LEAST_SPEEDUP:
                break
        return Comparison(*map(statistics.median, times), speedup.low > 1 and speedup.value > LEAST_SPEEDUP)  # type: ignore[call-arg, arg-type]

    def sample(self, steps: int) -> float:
        self._wait()
        began = time.perf_counter()
        for _ in range(steps):
            self._step()
        self._wait()
        return (time.perf_counter() - began) / steps

    def _wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()
