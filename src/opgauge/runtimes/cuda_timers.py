"""The timers on CUDA. The stopwatch puts two events around each call, and a timer then says how long the call took."""

from collections.abc import Callable

import torch

from opgauge.runtimes.cupti import recorder, span_s

# Two events on a held stream are taken to add less than this to the work between them.
MOST_ADDED_S = 20e-6


class EventTimer:
    """The time between the events, which includes some of their own."""

    def begin(self) -> None:
        """Comes before the stopwatch's first launch for a sample."""

    def seconds(self, events_s: float, own_launches: int, *, was_held: bool) -> float:
        """Comes once the second event has been reached. The stopwatch made `own_launches` before the first."""
        return events_s


class NetEventTimer(EventTimer):
    """The time between the events, less what they give for no work. `idle_s` measures that at its first call."""

    def __init__(self, idle_s: Callable[[], float]) -> None:
        self._idle_s = idle_s

    def seconds(self, events_s: float, own_launches: int, *, was_held: bool) -> float:
        # A stopwatch may be made while the device is shared, but a sample is taken only with the device alone.
        return events_s - self._idle_s()


class CuptiTimer(EventTimer):
    """The time from the start of the call's first kernel to the end of its last."""

    def __init__(self) -> None:
        self._recorder, self._is_new = recorder(), True

    def begin(self) -> None:
        if self._is_new:
            # The checks delay side streams with spins, and a sample must not take one of those for its own.
            torch.cuda.synchronize()
            self._recorder.collect()
            self._is_new = False
        self._recorder.begin()

    def seconds(self, events_s: float, own_launches: int, *, was_held: bool) -> float:
        torch.cuda.synchronize()
        seconds = span_s(self._recorder.collect(), own_launches)
        # A kernel could turn CUPTI off, or keep the stream waiting for something that it does not record.
        return max(seconds, events_s - MOST_ADDED_S) if was_held else seconds
