"""The timers on CUDA. A timer brackets each call that the stopwatch queues, and says how long the device took."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property

import torch

from opgauge.records.errors import Unjudgeable
from opgauge.runtimes.cuda_driver import write_word
from opgauge.runtimes.cupti import Activity, CuptiError, recorder

# Two events on a held stream are taken to add less than this to the work between them.
MOST_ADDED_S = 20e-6
# The host may be this many samples ahead of the device.
MOST_UNFINISHED = 3


class Bracket:
    """The two events around one call."""

    def __init__(self, start: torch.cuda.Event, end: torch.cuda.Event) -> None:
        self.start, self.end = start, end
        self._seconds: float | None = None

    def wait(self) -> float:
        """Waits for the call, and gives the time between the events. After that they can be used again."""
        if self._seconds is None:
            self.end.synchronize()
            self._seconds = self.start.elapsed_time(self.end) / 1e3
        return self._seconds


class EventTimer:
    """A timer that gives the time between two events, which includes some of their own."""

    def __init__(self) -> None:
        self._brackets: deque[Bracket] = deque()

    def prepare(self) -> Bracket:
        """Does all that may take long. The stopwatch calls this before it holds the stream."""
        if len(self._brackets) < MOST_UNFINISHED:
            return Bracket(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        (oldest := self._brackets.popleft()).wait()
        return Bracket(oldest.start, oldest.end)

    def open(self, bracket: Bracket, stream: torch.cuda.Stream) -> None:
        bracket.start.record(stream)

    def close(self, bracket: Bracket, stream: torch.cuda.Stream) -> None:
        bracket.end.record(stream)
        self._brackets.append(bracket)

    def time_of(self, bracket: Bracket, *, was_held: bool) -> float | Callable[[], float]:
        """The time of the latest call. Behind a long queue, events add up to 0.8 us more on an H200, so this waits."""
        return max(round(bracket.wait(), 9), 1e-9)

    def wait(self) -> None:
        """Waits for the latest call."""
        if self._brackets:
            self._brackets[-1].wait()

    def rest(self) -> None:
        """Comes after a measurement, whose times have all been read."""


class CuptiTimer(EventTimer):
    """A timer that gives the time from the start of a call's first kernel to the end of its last, on every stream.

    Fetching CUPTI's records takes longer than many samples do, so that is left until a time is asked for. The call's
    records are then found between those of two tiny fills, its marks, whose values no other fill has.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recorder = recorder()
        # This raises CuptiError where it cannot record.
        self._recorder.start()
        self._recorder.stop()
        self._mark = random.SystemRandom().randrange(2**29, 2**30)
        # By their opening marks, the calls that have not been fetched. Each list then gets its call's time.
        self._unfetched: dict[int, list[float]] = {}

    def prepare(self) -> Bracket:
        try:
            self._recorder.start()
        except CuptiError as error:
            raise Unjudgeable(f"CUPTI cannot start: {error}; --timer events does not need it") from None
        return super().prepare()

    def open(self, bracket: Bracket, stream: torch.cuda.Stream) -> None:
        self._mark += 2
        write_word(self._marked.data_ptr(), self._mark, stream)
        super().open(bracket, stream)

    def close(self, bracket: Bracket, stream: torch.cuda.Stream) -> None:
        super().close(bracket, stream)
        write_word(self._marked.data_ptr(), self._mark + 1, stream)

    def time_of(self, bracket: Bracket, *, was_held: bool) -> Callable[[], float]:
        found = self._unfetched[self._mark] = []

        def seconds() -> float:
            if not found:
                self._fetch()
            if not found:
                raise Unjudgeable(
                    "CUPTI did not record a timed call, as when another profiler has it; --timer events needs none"
                )
            # A kernel could turn CUPTI off, or keep the stream waiting for something that it does not record.
            return max(found[0], bracket.wait() - MOST_ADDED_S if was_held else 0.0, 1e-9)

        return seconds

    def rest(self) -> None:
        self._unfetched.clear()
        self._recorder.stop()

    def _fetch(self) -> None:
        torch.cuda.synchronize()
        unfetched, self._unfetched = self._unfetched, {}
        for mark, seconds in spans_s(self._recorder.collect(), unfetched).items():
            unfetched[mark].append(seconds)

    @cached_property
    def _marked(self) -> torch.Tensor:
        return torch.empty(1, dtype=torch.int32, device="cuda")


def spans_s(activities: Iterable[Activity], marks: Iterable[int]) -> dict[int, float]:
    """By opening mark, the seconds from the first start to the last end of what was launched before its closing one.

    A call whose records are not all there is left out.
    """
    ordered = sorted(activities, key=lambda each: each.launch)
    places = {each.filled: at for at, each in enumerate(ordered) if each.filled is not None}
    spans = {}
    for mark in marks:
        if mark in places and mark + 1 in places:
            work = ordered[places[mark] + 1 : places[mark + 1]]
            if all(0 < each.start <= each.end for each in work):
                start, end = min((each.start for each in work), default=0), max((each.end for each in work), default=0)
                spans[mark] = (end - start) / 1e9
    return spans
