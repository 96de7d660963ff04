"""Holds each CUDA timer beside torch.profiler on 120 cases from about 1 us to 1 ms, and gives its cost. Needs a GPU.

usage: python benchmarks/timers.py [--cases] [TIMER...]

Each timer has a process of its own, since only one thing in a process can use CUPTI. The profiler runs before them and
again after them, and its second run shows how well any timer could agree. `--cases` also prints every time.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import torch

import opgauge
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.records.timers import TIMERS, TimingMethod
from opgauge.runtimes import open_runtime

CLOSE_US, CLOSE_SHARE = 0.3, 0.03
SHORTEST_US, LONGEST_US = 1, 1000
SIZES = 20
PROFILED_CALLS = 15
# About 0.5 ms, which is time enough to queue any of these calls.
HOLD_CYCLES = 1_000_000
# Each is an operator, its arguments for N rows, and the most rows. The last launches two kernels at most sizes.
FAMILIES = [
    ("relu.default", "T([N, 1024], f32),", 2**18),
    ("add.Tensor", "T([N, 1024], f16), T([N, 1024], f16)", 2**18),
    ("_softmax.default", "T([N, 1024], f32), 1, False", 2**17),
    ("native_layer_norm.default", "T([N, 1024], bf16), [1024], T([1024], bf16), T([1024], bf16), 1e-05", 2**17),
    ("mm.default", "T([N, 2048], bf16), T([2048, 2048], bf16)", 2**16),
    ("sum.default", "T([N, 1024], f32),", 2**18),
]


def all_cases() -> list[opgauge.Case]:
    lines = []
    for op, args, most in FAMILIES:
        rows = [round(most ** (step / (SIZES - 1))) + step for step in range(SIZES)]
        lines += [f"Operator: aten.{op}", *(f"cnt: 1, (({args.replace('N', str(each))}), {{}})" for each in rows)]
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "cases.txt")).write_text("\n".join(lines) + "\n")
        return opgauge.load_cases(file)


def with_timer(timer: str, cases: list[opgauge.Case]) -> tuple[list[float], list[float], list[str | None]]:
    """For each case of ATen against itself: its time in us, the seconds that timing it took, and its verdict."""
    runtime, kernel, found = open_runtime("cuda", TimingMethod(timer=timer)), Kernel(name="aten"), []
    with TemporaryDirectory() as scratch:
        candidate = InProcessCandidate(kernel, runtime, Path(scratch))
        # The first pays for starting the timer.
        for case in [cases[0], *cases]:
            job = Job(case=case, kernel=kernel, settings=Settings(seed=0, timing=True))
            trial = Trial(job, candidate, runtime, Progress(runtime))
            outcome, began = trial.check(), time.perf_counter()
            outcome = outcome or trial.time()
            if outcome.timing is None:
                raise opgauge.OpgaugeError(f"{case.op} {case.args}: {outcome.status}: {outcome.message}")
            found.append((outcome.timing.kernel_s * 1e6, time.perf_counter() - began, outcome.timing.verdict))
    return tuple(map(list, zip(*found[1:], strict=True)))


def with_profiler(cases: list[opgauge.Case]) -> list[float]:
    """The median time of each case in us, with a cold L2. This shares no timing code with the judge."""
    device = open_runtime("cuda").device
    filler = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)
    barrier = torch.cuda.Event(enable_timing=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        # The profiler drops work that seems to lie outside its span, as it may if the two clocks differ.
        time.sleep(0.1)
        for case in cases:
            operator = find_operator(case.op, parse_arguments(case.args), "cuda")
            call = Inputs(operator, 0, device).guarded_copy()
            call.run(operator.baseline)
            for _ in range(PROFILED_CALLS):
                torch.cuda._sleep(HOLD_CYCLES)
                filler.view(torch.int32).fill_(1)
                barrier.record()
                call.run(operator.baseline)
                torch.cuda._sleep(0)
                torch.cuda.synchronize()
        time.sleep(0.1)
    on_device = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    spans = spans_between_spins([(each.time_range.start, each.time_range.end, each.name) for each in on_device])
    if len(spans) != len(cases) * PROFILED_CALLS:
        raise opgauge.OpgaugeError(f"the profiler recorded {len(spans)} of {len(cases) * PROFILED_CALLS} calls")
    return [median(spans[at : at + PROFILED_CALLS]) for at in range(0, len(spans), PROFILED_CALLS)]


def spans_between_spins(events: list[tuple[float, float, str]]) -> list[float]:
    """Each call comes after a spin and a fill, and before another spin."""
    events = sorted(events)
    spins = [at for at, (_, _, name) in enumerate(events) if "spin_kernel" in name]
    calls = (events[first + 2 : last] for first, last in zip(spins[::2], spins[1::2], strict=False))
    return [max(end for _, end, _ in call) - call[0][0] for call in calls]


def agreement(times: list[float], profiled: list[float]) -> str:
    pairs = [(own, true) for own, true in zip(times, profiled, strict=True) if SHORTEST_US <= true <= LONGEST_US]
    close = fmean(abs(own - true) <= max(CLOSE_US, CLOSE_SHARE * true) for own, true in pairs)
    short = sorted(own - true for own, true in pairs if true < CLOSE_US / CLOSE_SHARE)
    offsets = (
        f"; under 10 us it is off by {median(short):+.2f} us, from {short[0]:+.2f} to {short[-1]:+.2f}" if short else ""
    )
    return f"{close:.1%} of {len(pairs)} cases are within {CLOSE_US} us or {CLOSE_SHARE:.0%}{offsets}"


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(timers: list[str], prints_cases: bool) -> None:
    cases = all_cases()
    profiled = in_own_process(with_profiler, cases)
    columns = {"profiler": profiled}
    print(f"{len(cases)} cases of {min(profiled):.1f} to {max(profiled):,.0f} us on {torch.cuda.get_device_name()}")
    for timer in timers:
        try:
            columns[timer], costs, verdicts = in_own_process(with_timer, timer, cases)
        except Exception as error:
            print(f"{timer}: failed: {error!r}", flush=True)
            continue
        false, unclear = (sum(each in kinds for each in verdicts) for kinds in (("faster", "slower"), ("unclear",)))
        print(f"{timer}: {agreement(columns[timer], profiled)}")
        print(
            f"  timing a case takes {fmean(costs) * 1e3:.1f} ms; {false} false verdicts, {unclear} unclear", flush=True
        )
    columns["again"] = in_own_process(with_profiler, cases)
    print(f"the profiler again: {agreement(columns['again'], profiled)}")
    if prints_cases:
        print(*(f"{name:>10}" for name in columns))
        for case, *times in zip(cases, *columns.values(), strict=True):
            print(*(f"{each:10.2f}" for each in times), case.op, case.args)


if __name__ == "__main__":
    main([each for each in sys.argv[1:] if each != "--cases"] or list(TIMERS), "--cases" in sys.argv)
