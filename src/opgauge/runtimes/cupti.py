"""The CUPTI timer, which reads the times at which the device itself started and ended each kernel, copy and fill."""

import atexit
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from opgauge.records.errors import OpgaugeError, Unjudgeable, missing_extra

# The kernel behind `torch.cuda._sleep`, with which each sample starts.
SPIN_KERNEL = "spin_kernel"
BUFFER_BYTES = 2**20
# A forced flush holds back no buffer.
_FORCED = 1


class Activity(NamedTuple):
    """One piece of the device's work. `launch` rises with each of the host's calls, and the times are in ns."""

    launch: int
    start: int
    end: int
    is_spin: bool


def span_s(activities: Iterable[Activity], own_launches: int) -> float:
    """The seconds from the first start to the last end in a sample, on whichever streams.

    The activities may begin with the judge's preparations. Then come the stopwatch's `own_launches`, of which the first
    is its spin. All the rest are the call's, even if they are spins too.
    """
    ordered = sorted(activities)
    first = next((at for at, each in enumerate(ordered) if each.is_spin), len(ordered))
    if first + own_launches > len(ordered) or not all(0 < each.start <= each.end for each in ordered[first:]):
        raise Unjudgeable(
            "CUPTI did not record a timed call, as when another profiler has it; --timer events needs none"
        )
    if not (work := ordered[first + own_launches :]):
        return 0.0
    return (max(each.end for each in work) - min(each.start for each in work)) / 1e9


@cache
def cupti_module() -> Any:
    try:
        return import_module("cupti.cupti")
    except ImportError as error:
        raise OpgaugeError(f"{missing_extra('--timer cupti', 'cupti')} ({error})") from None


class Recorder:
    """This process's subscription to CUPTI, which lasts until it exits. A process can have only one: use `recorder`."""

    def __init__(self) -> None:
        self._cupti = cupti_module()
        kinds = self._cupti.ActivityKind
        self._kernel, self._kinds = kinds.CONCURRENT_KERNEL, (kinds.CONCURRENT_KERNEL, kinds.MEMCPY, kinds.MEMSET)
        # CUPTI also delivers full buffers unasked, and outside a sample those are dropped.
        self._activities: list[Activity] | None = None
        try:
            self._cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._receive)
            for kind in self._kinds:
                self._cupti.activity_enable(kind)
        except Exception as error:
            raise Unjudgeable(f"CUPTI cannot start: {error}; --timer events does not need it") from None
        # Otherwise CUPTI would deliver its last buffer to an interpreter that has ended.
        atexit.register(self._stop)

    def begin(self) -> None:
        self._activities = []

    def collect(self) -> list[Activity]:
        """What has been delivered since `begin`, and all that has ended since. The device must be idle."""
        self._cupti.activity_flush_all(_FORCED)
        activities, self._activities = self._activities, None
        return activities or []

    def _receive(self, records: list[Any]) -> None:
        if (activities := self._activities) is not None:
            activities += [
                Activity(
                    each.correlation_id, each.start, each.end, each.kind == self._kernel and SPIN_KERNEL in each.name
                )
                for each in records
                if each.kind in self._kinds
            ]

    def _stop(self) -> None:
        for kind in self._kinds:
            self._cupti.activity_disable(kind)
        self.collect()


recorder = cache(Recorder)
