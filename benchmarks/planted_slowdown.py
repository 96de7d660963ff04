"""How often a kernel that is 5% slower than its baseline is called slower, on cases over 10 us. Needs a GPU.

usage: python benchmarks/planted_slowdown.py SOURCE SAMPLE [TIMER]

One more launch would add over 5% to a short case. So ATen is followed by a spin on both sides, and the kernel's spin
is the longer. The kernel is timed as a user's is, with new values for every call and each call checked.
"""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median, quantiles
from typing import Any

import torch

import opgauge
from opgauge.judge.checks import Checker, Wrong
from opgauge.judge.reference.reference import Reference, make_reference
from opgauge.judge.reference.setup import reference_for
from opgauge.judge.timing.batched_calls import checked_calls
from opgauge.judge.timing.measurement import Measurement
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.records.result import Timing
from opgauge.records.timers import TimingMethod
from opgauge.runtimes import open_runtime
from opgauge.runtimes.runtime import Runtime

SLOWDOWN = 0.05
SHORTEST_S = 10e-6
LEAST_CYCLES = 200


def with_spin(function: Callable[..., Any], cycles: int) -> Callable[..., Any]:
    def spinning(*args: Any, **kwargs: Any) -> Any:
        outputs = function(*args, **kwargs)
        torch.cuda._sleep(LEAST_CYCLES + cycles)
        return outputs

    return spinning


def measured(case: opgauge.Case, reference: Reference, runtime: Runtime, cycles: int) -> Timing:
    operator = reference.operator
    calls = checked_calls(
        reference,
        reference.baseline,
        lambda inputs, effects: Checker(make_reference(operator, inputs)).check(effects),
        1,
        runtime,
    )
    padded = replace(reference, operator=replace(operator, baseline=with_spin(operator.baseline, 0)))
    kernel = FunctionSampler(with_spin(operator.baseline, cycles), runtime)
    return Measurement(padded, kernel, runtime, calls).take(lambda: None, case)


def main(source: str, sample: int, timer: str | None) -> None:
    runtime = open_runtime("cuda", TimingMethod(timer=timer))
    runtime.has_user_kernel = True

    def seconds(cycles: int) -> float:
        stopwatch = runtime.stopwatch()
        return median(stopwatch.time(lambda: lambda: torch.cuda._sleep(cycles)).seconds for _ in range(101))

    cycles_per_s, timings = 1e6 / (seconds(2_000_000) - seconds(1_000_000)), []
    cases = opgauge.load_cases(source, sample=sample, seed=3)
    for case in cases:
        job = Job(case=case, kernel=Kernel(name="aten"), settings=Settings(seed=0, timing=True))
        # ATen can miss the bound, and differ from itself.
        with suppress(Unjudgeable, Wrong):
            reference, _ = reference_for(job, runtime)
            if (usual_s := measured(case, reference, runtime, 0).kernel_s) > SHORTEST_S:
                timings.append(measured(case, reference, runtime, round(SLOWDOWN * usual_s * cycles_per_s)))
    verdicts = Counter(timing.verdict for timing in timings)
    low, *_, high = cuts = quantiles([1 / timing.speedup - 1 for timing in timings], n=20)
    environment = runtime.environment()
    print(f"{len(timings)} of {len(cases)} cases are over 10 us on {environment.hardware}, by {environment.timer}")
    print(f"found: {verdicts['slower'] / len(timings):.1%} of {dict(verdicts)}")
    print(f"the slowdown as measured: median {cuts[9]:.1%}, and {low:.1%} to {high:.1%} for nine in ten")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] if sys.argv[3:] else None)
