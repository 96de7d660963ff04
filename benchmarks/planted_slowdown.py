"""How often a kernel that is ATen plus 10% is called slower, on cases over 20 us. Needs a GPU.

usage: python benchmarks/planted_slowdown.py SOURCE SAMPLE

The slowed kernel is timed as a user's is, with new values for every call.
"""

import sys
from collections import Counter
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

import torch

import opgauge
from opgauge.judge.reference.setup import reference_for
from opgauge.judge.timing.measurement import Measurement
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.runtimes import open_runtime

SLOWDOWN = 0.1
SHORTEST_S = 20e-6


def main(source: str, sample: int) -> None:
    runtime = open_runtime("cuda")

    def seconds(*spins: int) -> float:
        stopwatch = runtime.stopwatch()
        return median(stopwatch.time(lambda: lambda: [*map(torch.cuda._sleep, spins)]).seconds for _ in range(101))

    cycles_per_s = 1e6 / (seconds(2_000_000) - seconds(1_000_000))
    launch_s = seconds(1000, 0) - seconds(1000)

    def slowed(function: Callable[..., Any], by_s: float) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            outputs = function(*args, **kwargs)
            torch.cuda._sleep(max(round((by_s - launch_s) * cycles_per_s), 0))
            return outputs

        return kernel

    timings = []
    for case in opgauge.load_cases(source, sample=sample, seed=3):
        job = Job(case=case, kernel=Kernel(name="aten"), settings=Settings(seed=0, timing=True))
        try:
            reference, _ = reference_for(job, runtime)
        except Unjudgeable:
            continue
        baseline = reference.operator.baseline
        plain = Measurement(reference, FunctionSampler(baseline, runtime), runtime, trusted=True)
        if (usual_s := plain.take(lambda: None, stated_bytes=None).kernel_s) > SHORTEST_S:
            slower = FunctionSampler(slowed(baseline, SLOWDOWN * usual_s), runtime)
            bench = Measurement(reference, slower, runtime, trusted=False)
            timings.append(bench.take(lambda: None, stated_bytes=None))
    verdicts = Counter(timing.verdict for timing in timings)
    low, *_, high = cuts = quantiles([1 / timing.speedup - 1 for timing in timings], n=20)
    print(f"{len(timings)} cases over 20 us on {torch.cuda.get_device_name()}: {dict(verdicts)}")
    print(f"found: {verdicts['slower'] / len(timings):.1%}")
    print(f"the slowdown as measured: median {cuts[9]:.1%}, and {low:.1%} to {high:.1%} for nine in ten")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
