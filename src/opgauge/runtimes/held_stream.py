"""The CUDA stopwatch, which measures a call's time on the device without the gaps between its launches."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import torch

from opgauge.runtimes.cuda_driver import has_driver, reset_persisting_lines
from opgauge.runtimes.cuda_timers import EventTimer
from opgauge.runtimes.runtime import Reading, Stopwatch, Work
from opgauge.runtimes.side_streams import on_each_side_stream

# The spin counts cycles. At a slower clock than this a hold only lasts longer.
CYCLES_PER_S = 2e9
# The L2 flush is part of the hold, and is taken to write this many bytes a second. A slower one only holds for longer.
FASTEST_WRITE = 4.5e12
# A hold lasts this many times as long as the host took to queue the last sample, and this much more. Any longer, and
# the device and the host would both wait for the spin in every sample.
HOLD_FACTOR, HOLD_MARGIN_S = 1.3, 12e-6
# A case's first sample finds the host's caches cold. If it outlasts its hold, it has to be taken again.
FIRST_HOLD_S = 300e-6
LONGEST_HOLD_S = 0.05
# A call that outlasts this many holds in a row, each twice as long as it took before, is waiting for the device.
HOLDS_TRIED = 4


class HeldStream(Stopwatch):
    """A stopwatch that keeps the stream busy while the host queues the work, so that no launch gap is timed.

    The hold is a spin of fixed length, not a wait for the host, so a call that compiles or synchronises cannot
    deadlock it. A sample counts only if the stream was still held when the call had been queued.
    With no `cache_filler`, the L2 stays as the last call left it.

    One that `suspects_tricks` also holds back any other stream that the work uses, and evicts the lines that it has
    asked the L2 to keep. That makes samples slower to take and noisier, so built-in peers are spared it.
    """

    def __init__(
        self, stream: torch.cuda.Stream, cache_filler: torch.Tensor | None, timer: EventTimer, *, suspects_tricks: bool
    ) -> None:
        self._timer = timer
        self._suspects_tricks = suspects_tricks
        self._resets_lines = suspects_tricks and cache_filler is not None and has_driver()
        self._stream = stream
        self._cache_filler = cache_filler
        self._flush_s = 0.0 if cache_filler is None else cache_filler.nbytes / FASTEST_WRITE
        self._hold_s = FIRST_HOLD_S
        self._holds_outlasted = 0

    def time(self, prepare: Callable[[], Work]) -> Reading:
        while not (reading := self.attempt(prepare)).counts:
            del reading
        return reading

    def attempt(self, prepare: Callable[[], Work]) -> Reading:
        reading, was_held, queued_s = self._once(prepare())
        if self.caveat:
            return reading
        needed_s = HOLD_FACTOR * queued_s if was_held else 2 * max(queued_s, self._hold_s)
        self._hold_s = min(HOLD_MARGIN_S + needed_s, LONGEST_HOLD_S)
        self._holds_outlasted = 0 if was_held else self._holds_outlasted + 1
        if self._holds_outlasted == HOLDS_TRIED:
            self.caveat, self._hold_s = "waits for the device during the call, so its time includes launch gaps", 0.0
        return reading._replace(counts=was_held)

    def _once(self, work: Work) -> tuple[Reading, bool, float]:
        """Takes one sample. It also says whether the hold lasted until all was queued, and how long queuing took."""
        timer, stream = self._timer, self._stream
        bracket = timer.prepare()
        if self._resets_lines:
            # The flush does not evict lines that the last call has marked as persisting.
            timer.wait()
            reset_persisting_lines()

        def hold_back(other: torch.cuda.Stream) -> None:
            """Another stream would otherwise start during the hold, and its work would go untimed."""
            other.wait_event(bracket.start)

        with on_each_side_stream(stream, hold_back) if self._suspects_tricks else nullcontext():
            torch.cuda._sleep(int(max(self._hold_s - self._flush_s, 0) * CYCLES_PER_S))
            held_from = time.perf_counter()
            if self._cache_filler is not None:
                self._cache_filler.zero_()
            if self.caveat:
                stream.synchronize()
            timer.open(bracket, stream)
            began = time.perf_counter_ns()
            outputs = work()
            host_ns = time.perf_counter_ns() - began
            timer.close(bracket, stream)
            was_held, queued_s = not bracket.start.query(), time.perf_counter() - held_from
        return Reading(timer.time_of(bracket, was_held=was_held), lambda: outputs, host_ns / 1e9), was_held, queued_s
