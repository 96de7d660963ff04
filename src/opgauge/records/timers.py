"""The ways to time a call on CUDA, and the text by which a result names the one that it had."""

from msgspec import Struct

from opgauge.records.errors import OpgaugeError

# Each value of --timer, with the words that start its results' `timer`. Stored runs hold those, so they never change.
TIMERS = {"cupti": "CUPTI", "events": "CUDA events"}
DEFAULT_TIMER = "cupti"

_CACHES = {False: ", cold L2", True: ", warm L2"}


class TimingMethod(Struct, frozen=True, kw_only=True):
    """How calls are timed on CUDA. Every other device has only one way."""

    # One of TIMERS. None stands for the default, or for events where that cannot start.
    timer: str | None = None
    # Whether timed calls find the L2 cache as the call before left it.
    warm_cache: bool = False
    # Whether each call is captured in a CUDA graph, and the graph's replays are timed.
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        if self.timer not in (None, *TIMERS):
            raise OpgaugeError(f"the timer must be one of {', '.join(TIMERS)}, not {self.timer!r}")

    def require_device(self, device: str) -> None:
        if device != "cuda" and (self.timer or self.cuda_graph):
            option = "--cuda-graph" if self.cuda_graph else "--timer"
            raise OpgaugeError(f"{option} is for a CUDA device, and this run's device is {device}")

    def __str__(self) -> str:
        replay = ", graph replay" if self.cuda_graph else ""
        return f"{TIMERS[self.timer or DEFAULT_TIMER]}, held stream{replay}{_CACHES[self.warm_cache]}"


def count_the_same(one: str, other: str) -> bool:
    """Whether two results' timers take in the same span, whatever they do to the cache."""
    first, second = (each.removesuffix(_CACHES[False]).removesuffix(_CACHES[True]) for each in (one, other))
    return first == second
