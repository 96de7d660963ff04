"""Cases a second, for opgauge and for Triton's do_bench on each side, on one random sample. Needs a GPU.

usage: python benchmarks/against_do_bench.py SOURCE SAMPLE WARM_UP

A sample is too short to show the rate of a long run, where starting and loading libraries hardly count. So both
first go through WARM_UP other cases, and opgauge's time with that start is given too.
"""

import sys
import time
from contextlib import suppress

import torch
from triton.testing import do_bench

import opgauge
from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.workers.options import WorkerOptions
from opgauge.workers.placement import start_workers
from opgauge.workers.pool import Pool


def with_opgauge(warm_up: list[opgauge.Case], sample: list[opgauge.Case]) -> tuple[float, float]:
    kernel, settings, times = Kernel(name="aten"), Settings(seed=0, timing=True), [time.perf_counter()]
    with start_workers(WorkerOptions(device="cuda", workers=None, timeout=120, warm_cache=False), None) as devices:
        pool = Pool(devices)
        pool.open()
        for cases in (warm_up, sample):
            pool.add([Job(case=case, kernel=kernel, settings=settings) for case in cases])
            timed = sum(judged.outcome.timing is not None for judged, _ in pool.outcomes())
            times.append(time.perf_counter())
            print(f"opgauge timed {timed} of {len(cases)}")
    return (times[1] - times[0]) / len(warm_up), (times[2] - times[1]) / len(sample)


def one_case(case: opgauge.Case, *, timed: bool) -> float | None:
    """One comparison and two timings, on the inputs that opgauge would draw. Returns the speedup."""
    operator = find_operator(case.op, parse_arguments(case.args), "cuda")
    inputs = Inputs(operator, 0, torch.device("cuda"))
    calls = inputs.copy(), inputs.copy()
    try:
        first, second = (call.run(operator.baseline) for call in calls)
        with suppress(AssertionError):
            torch.testing.assert_close(first, second, atol=1e-2, rtol=1e-2, equal_nan=True)
        if not timed:
            return None
        baseline_ms, kernel_ms = (do_bench(lambda call=call: call.run(operator.baseline)) for call in calls)
    except (RuntimeError, IndexError):
        return None
    return float(baseline_ms / kernel_ms)


def main(source: str, sample_size: int, warm_up_size: int) -> None:
    sample = opgauge.load_cases(source, sample=sample_size, seed=1)
    chosen = {case.id for case in sample}
    warm_up = [case for case in opgauge.load_cases(source, sample=warm_up_size, seed=2) if case.id not in chosen]
    cold_s, own_s = with_opgauge(warm_up, sample)
    for case in {case.op: case for case in warm_up}.values():
        one_case(case, timed=False)
    began = time.perf_counter()
    speedups = [speedup for case in sample if (speedup := one_case(case, timed=True))]
    peer_s = (time.perf_counter() - began) / len(sample)
    print(f"do_bench timed {len(speedups)} of {len(sample)}")
    print(f"on {torch.cuda.get_device_name()}, for each of {len(sample)} cases:")
    print(f"do_bench {peer_s * 1e3:.1f} ms, opgauge {own_s * 1e3:.1f} ms: {peer_s / own_s:.1f}x the rate")
    print(f"opgauge on the {len(warm_up)} warm-up cases, start included: {cold_s * 1e3:.1f} ms each")
    print(f"do_bench's speedups within 3% of 1: {sum(abs(each - 1) <= 0.03 for each in speedups) / len(speedups):.1%}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
