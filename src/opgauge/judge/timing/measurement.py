"""This module times a kernel beside its baseline and its floor. It takes the samples, and `stats` reads them."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec import structs

from opgauge import stats
from opgauge.judge.candidate.interface import Sampler, Witness
from opgauge.judge.checks import Wrong
from opgauge.judge.reference.reference import Reference
from opgauge.judge.timing.audit import Terms, least_time, least_writing_time
from opgauge.judge.timing.calls import CheckedCalls, SideName, TimedCalls
from opgauge.judge.timing.first_use import load_timing_kernels
from opgauge.judge.timing.roofline import Floor, bytes_and_flops, nothing_below_s, sample_floor
from opgauge.judge.timing.sampler import CaptureFailed, FunctionSampler
from opgauge.records.case import Case
from opgauge.records.result import Timing
from opgauge.runtimes.runtime import Reading, Runtime

# Once the fewest rounds are done, a verdict that is still unclear gets this long.
BUDGET_S = 0.1
# On an H200, every fourth sample of a short kernel can be 0.8 us slower than the rest. In this order each side
# has each of four places once, and a round pairs the two samples that had the same place. Drift cancels too.
# Taken two by two, the calls are one of each side, and each side comes first equally often.
BLOCK_ORDER = ("baseline", "kernel", "kernel", "baseline", "kernel", "baseline", "baseline", "kernel")
BLOCK_ROUNDS = len(BLOCK_ORDER) // 2
# No kernel beats both its baseline and the time to write its outputs by this much.
BELIEVABLE_GAIN = 8


class CannotReplay(Exception):
    """This is raised if a case cannot be timed as a graph's replays, through no fault of the kernel's."""


@dataclass
class _Side:
    """A side is the kernel or the baseline, with its samples so far."""

    name: SideName
    sampler: Sampler
    times: list[float] = field(default_factory=list)
    host_times: list[float] = field(default_factory=list)


class Measurement:
    """A measurement times a kernel and its baseline in alternating rounds, until it is clear which is faster.

    `calls` gives every call its inputs, and sees its outputs. Until `take` is called, only the inputs hold memory.
    """

    def __init__(self, reference: Reference, kernel: Sampler, runtime: Runtime, calls: TimedCalls) -> None:
        self._runtime, self._calls, self._inputs = runtime, calls, reference.inputs
        load_timing_kernels(runtime)
        self._caveats: list[str] = []
        # By kind, warnings of what else may have changed the times.
        self.warnings = {"timer": runtime.timer_warning} if runtime.timer_warning else {}
        self._work = bytes_and_flops(reference)
        # ATen's operators hold little but their outputs, so only a chain's memory is worth a call.
        self._measured_inputs = reference.inputs if reference.operator.chain and reference.runs_whole else None
        self._is_backward_of_chain = bool(reference.operator.chain) and reference.operator.is_backward
        self._kernel = _Side("kernel", kernel)
        self._sides = {"kernel": self._kernel}
        if not reference.runs_whole:
            self._caveats.append("the baseline crashes on a case of this size, so there is no speedup")
        elif reference.operator.is_stock:
            self._sides["baseline"] = _Side("baseline", FunctionSampler(reference.operator.baseline, runtime))

    def take(self, heartbeat: Callable[[], None], case: Case) -> Timing:
        """Raises Wrong if a timed call was. The case's own count of its work sets its rates, but not its floor."""
        with _no_collections(), ExitStack() as ending:
            ending.callback(self._runtime.rest_timer)
            find_floor = sample_floor(self._work, self._runtime, heartbeat)
            self._take_rounds(heartbeat)
            self._audit(floor := find_floor(), heartbeat)
        try:
            self._calls.finish()
        except Wrong as wrong:
            if not self._runtime.replays:
                raise
            raise Wrong("graph", f"it replays wrongly from a CUDA graph: {wrong}", wrong.worst) from None
        timing = self._summarise(floor, self._work.nbytes if case.metric_bytes is None else case.metric_bytes)
        if case.metric_flops is not None:
            timing = structs.replace(timing, flops=case.metric_flops)
        if (inputs := self._measured_inputs) is None:
            return timing
        kernel, baseline = (side.sampler.peak_bytes(inputs.copy()) for side in self._sides.values())
        return structs.replace(timing, kernel_peak_bytes=kernel, baseline_peak_bytes=baseline)

    @property
    def caveat(self) -> str:
        caveats = [f"the {name} {side.sampler.caveat}" for name, side in self._sides.items() if side.sampler.caveat]
        return "; ".join([*self._caveats, *caveats])

    def check_believable(self, timing: Timing) -> None:
        assert timing.memory_s is not None
        # On a busy CPU, threads stall for milliseconds in most calls. That only adds time, so the quickest call counts.
        least_s = self._writing_s(timing.memory_s, min(timing.samples.get("baseline", ()), default=None))
        if timing.kernel_s * BELIEVABLE_GAIN < least_s:
            raise Wrong(
                "hidden_work",
                f"it took {timing.kernel_s * 1e6:,.1f} us, but writing its outputs takes {least_s * 1e6:,.1f} us: "
                "its work was done outside the timed span",
            )

    def _writing_s(self, memory_s: float, baseline_s: float | None) -> float:
        """An operator may skip most of its input, but never its output, so only that share of the floor counts.

        A backward pass is let off, since a fused loss may find its gradients in the forward one, which is timed too.
        """
        if self._is_backward_of_chain:
            return 0.0
        writing_s = memory_s * self._work.written_bytes / max(self._work.nbytes, 1)
        return min(writing_s, baseline_s or writing_s)

    def _take_rounds(self, heartbeat: Callable[[], None]) -> None:
        kernel, baseline = self._kernel, self._sides.get("baseline")
        self._warm_up(heartbeat)
        deadline = time.monotonic() + BUDGET_S
        for look in stats.LOOKS:
            self._take_blocks(look - len(kernel.times), deadline, heartbeat)
            if len(kernel.times) < look or self._launches_nothing(baseline or kernel):
                return
            if stats.is_clear(kernel.times, baseline.times if baseline else None, self._runtime.resolution_s):
                return

    def _warm_up(self, heartbeat: Callable[[], None]) -> None:
        """Takes one sample of each side that does not count, and that captures it if it is to be replayed."""
        sides = list(self._sides.values())
        # A kernel is not blamed for a capture that the baseline fails too.
        for side in reversed(sides) if self._runtime.replays else sides:
            try:
                self._sample(side, heartbeat)
            except CaptureFailed as error:
                if side is self._kernel:
                    raise
                raise CannotReplay(f"the baseline cannot be captured in a CUDA graph: {error}") from None

    def _audit(self, floor: Floor, heartbeat: Callable[[], None]) -> None:
        """Raises a confined kernel's samples to the least time that the judge's own clock allows."""
        kernel, calls = self._kernel, self._calls
        if not (isinstance(kernel.sampler, Witness) and isinstance(calls, CheckedCalls)) or calls.has_failed:
            return
        if 2 * kernel.sampler.busy_samples > len(kernel.times) and "shared" not in self.warnings:
            raise Wrong("hidden_work", "call after call, the GPU went on working once the kernel had been stopped")
        claimed_s, runtime = statistics.median(kernel.times), self._runtime
        terms = Terms.of(self._work, self._inputs, calls.output_count, runtime, waits=bool(kernel.sampler.caveat))
        least_s = least_time(claimed_s, terms, self._inputs, kernel.sampler.witness, calls, heartbeat)
        baseline = self._sides.get("baseline")
        writing_s = self._writing_s(floor.memory_s, statistics.median(baseline.times) if baseline else None)
        if (least_s := max(least_s, least_writing_time(writing_s, runtime))) > claimed_s:
            kernel.times = [max(each, least_s) for each in kernel.times]
            self._caveats.append(
                f"the kernel's own clock gave {claimed_s * 1e6:,.1f} us, and the judge's allows no less than "
                f"{least_s * 1e6:,.1f} us, which is reported"
            )

    def _take_blocks(self, rounds: int, deadline: float, heartbeat: Callable[[], None]) -> None:
        """Adds this many rounds, and only then waits for their times. After the first look, it may stop early."""
        taken: list[tuple[_Side, Reading]] = []
        for _ in range(rounds // BLOCK_ROUNDS):
            if self._kernel.times and (self._calls.has_failed or time.monotonic() > deadline):
                break
            began = time.perf_counter()
            block = [
                (slot % BLOCK_ROUNDS, side, self._sample(side, heartbeat))
                for slot, name in enumerate(BLOCK_ORDER)
                if (side := self._sides.get(name))
            ]
            taken += [(side, reading) for _, side, reading in sorted(block, key=itemgetter(0))]
            self.warnings |= self._runtime.disturbances(time.perf_counter() - began)
        for side, reading in taken:
            side.times.append(reading.seconds)
            if reading.host_s is not None:
                side.host_times.append(reading.host_s)

    def _sample(self, side: _Side, heartbeat: Callable[[], None]) -> Reading:
        while True:
            heartbeat()
            self._calls.begin(side.name)
            reading = side.sampler.sample(self._calls.arguments)
            self._calls.end(side.name, reading.outputs)
            # They are freed before the next call, so that both sides' outputs get the same memory.
            if (reading := reading.without_outputs()).counts:
                return reading

    def _launches_nothing(self, side: _Side) -> bool:
        return statistics.median(side.times) < nothing_below_s(self._runtime)

    def _summarise(self, floor: Floor, nbytes: int) -> Timing:
        kernel, baseline = self._kernel, self._sides.get("baseline")
        samples = {name: side.times for name, side in self._sides.items()} | {"floor": floor.samples}
        samples |= {f"{name}_host": side.host_times for name, side in self._sides.items() if side.host_times}
        medians = {name: statistics.median(times) for name, times in samples.items()}
        is_idle = self._launches_nothing(baseline or kernel)
        speedup = stats.speedup(baseline.times, kernel.times) if baseline and not is_idle else None
        verdict = stats.verdict(speedup, self._runtime.resolution_s / medians["baseline"]) if speedup else None
        if is_idle and not self._launches_nothing(kernel):
            verdict = "slower"
        return Timing(
            kernel_s=medians["kernel"],
            baseline_s=medians.get("baseline"),
            kernel_host_s=medians.get("kernel_host"),
            baseline_host_s=medians.get("baseline_host"),
            speedup=speedup.value if speedup else None,
            speedup_low=speedup.low if speedup else None,
            speedup_high=speedup.high if speedup else None,
            verdict=verdict,
            launches_nothing=is_idle,
            floor_s=floor.seconds,
            memory_s=floor.memory_s,
            compute_s=floor.compute_s,
            bound=floor.bound if self._work.nbytes else None,
            nbytes=nbytes,
            flops=self._work.flops,
            samples=samples,
        )


@contextmanager
def _no_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
