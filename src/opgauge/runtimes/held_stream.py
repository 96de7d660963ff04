"""The CUDA stopwatch, which measures a call's time on the device without the gaps between its launches."""

import ctypes
import gc
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from opgauge.runtimes.cuda_timers import EventTimer
from opgauge.runtimes.runtime import Reading, Stopwatch, Work

# The spin counts cycles. At a slower clock than this a hold only lasts longer.
CYCLES_PER_S = 2e9
# The L2 flush is part of the hold, and is taken to write this many bytes a second. A slower one only holds for longer.
FASTEST_WRITE = 4.5e12
# A hold lasts this many times as long as the host took to queue the last sample, and this much more. Any longer, and
# the device and the host would both wait for the spin in every sample.
HOLD_FACTOR, HOLD_MARGIN_S = 1.3, 12e-6
FIRST_HOLD_S = 100e-6
LONGEST_HOLD_S = 0.05
# A call that outlasts this many holds in a row, each twice as long as it took before, is waiting for the device.
HOLDS_TRIED = 4


@contextmanager
def on_each_side_stream(
    own: torch.cuda.Stream, action: Callable[[torch.cuda.Stream], object]
) -> Iterator[Collection[object]]:
    """Calls `action` on each stream other than `own`, the first time that PyTorch makes it the current one.

    Triton launches on PyTorch's current stream too. The block gets the set of those streams, which grows as it runs.
    """
    others: set[torch.cuda.Stream] = set()

    def notice() -> None:
        stream = torch.cuda.current_stream()
        if stream != own and stream not in others and not torch.cuda.is_current_stream_capturing():
            others.add(stream)
            action(stream)

    try:
        with after_each_stream_switch(notice):
            yield others
    finally:
        if others:
            torch.cuda.set_stream(own)


@contextmanager
def after_each_stream_switch(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` after `torch.cuda.set_stream`, `torch.accelerator.set_stream` and the start of `with stream:`."""

    def watched(switch: Callable[..., Any]) -> Callable[..., Any]:
        def switch_and_notice(*args: Any, **kwargs: Any) -> Any:
            result = switch(*args, **kwargs)
            notice()
            return result

        return switch_and_notice

    # `torch.Stream` is a C type, whose methods can be replaced only in the dictionary behind its read-only view.
    (methods,) = gc.get_referents(vars(torch.Stream))
    places = [(vars(torch._C), "_cuda_setStream"), (vars(torch._C), "_accelerator_setStream"), (methods, "__enter__")]
    switches = [(names, name, names[name]) for names, name in places if name in names]

    def install(wrap: Callable[[Any], Any]) -> None:
        for names, name, switch in switches:
            names[name] = wrap(switch)
        _forget_cached_methods(torch.Stream)

    install(watched)
    try:
        yield
    finally:
        install(lambda switch: switch)


_forget_cached_methods = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    """On an AMD GPU there is none."""
    return None if torch.version.hip else ctypes.CDLL("libcuda.so.1")


class HeldStream(Stopwatch):
    """A stopwatch that keeps the stream busy while the host queues the work, so that no launch gap is timed.

    The hold is a spin of fixed length, not a wait for the host, so a call that compiles or synchronises cannot
    deadlock it. A sample counts only if the stream was still held when the call had been queued. Each sample is
    waited for: behind a long queue, a short kernel measures up to 0.8 us longer on an H200.
    With no `cache_filler`, the L2 stays as the last call left it.

    One that `suspects_tricks` also holds back any other stream that the work uses, and evicts the lines that it has
    asked the L2 to keep. That makes samples slower to take and noisier, so built-in peers are spared it.
    """

    def __init__(
        self, stream: torch.cuda.Stream, cache_filler: torch.Tensor | None, timer: EventTimer, *, suspects_tricks: bool
    ) -> None:
        self._timer = timer
        self._suspects_tricks = suspects_tricks
        self._stream = stream
        self._cache_filler = cache_filler
        self._flush_s = 0.0 if cache_filler is None else cache_filler.nbytes / FASTEST_WRITE
        self._hold_s = FIRST_HOLD_S
        self._holds_outlasted = 0
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)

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

    def _hold_back(self, other: torch.cuda.Stream) -> None:
        other.wait_event(self._start)

    def _once(self, work: Work) -> tuple[Reading, bool, float]:
        """Takes one sample. It also says whether the hold lasted until all was queued, and how long queuing took."""
        if self._suspects_tricks and self._cache_filler is not None and (driver := _cuda_driver()):
            # The flush does not evict lines that a kernel has marked as persisting. A device without any refuses this.
            driver.cuCtxResetPersistingL2Cache()
        self._timer.begin()
        # Another stream would otherwise start during the hold, and its work would go untimed.
        with on_each_side_stream(self._stream, self._hold_back) if self._suspects_tricks else nullcontext():
            torch.cuda._sleep(int(max(self._hold_s - self._flush_s, 0) * CYCLES_PER_S))
            held_from = time.perf_counter()
            if self._cache_filler is not None:
                self._cache_filler.zero_()
            if self.caveat:
                self._stream.synchronize()
            self._start.record(self._stream)
            began = time.perf_counter_ns()
            outputs = work()
            host_ns = time.perf_counter_ns() - began
            self._end.record(self._stream)
            was_held, queued_s = not self._start.query(), time.perf_counter() - held_from
        self._end.synchronize()
        events_s, own_launches = self._start.elapsed_time(self._end) / 1e3, 1 + (self._cache_filler is not None)
        device_ns = max(round(self._timer.seconds(events_s, own_launches, was_held=was_held) * 1e9), 1)
        return Reading(device_ns / 1e9, lambda: outputs, host_ns / 1e9), was_held, queued_s
