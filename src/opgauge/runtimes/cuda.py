"""An NVIDIA GPU through PyTorch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch

from opgauge.model.errors import OpgaugeError
from opgauge.model.job import Environment
from opgauge.runtimes.runtime import Runtime, Stopwatch, Work, software_details

# About 0.1 ms at 2 GHz: enough for the host to queue most calls.
FIRST_HOLD_CYCLES = 200_000
# About 50 ms. A call that is still not queued by then is waiting for the device itself.
LONGEST_HOLD_CYCLES = 100_000_000
# About 20 ms: whatever the caller's stream does not wait for is then sure to be late.
SIDE_DELAY_CYCLES = 40_000_000
KEPT_CACHE_BYTES = 2**31


@contextmanager
def _on_each_side_stream(action: Callable[[torch.cuda.Stream], object]) -> Iterator[Collection[object]]:
    """Acts when PyTorch first makes another stream the current one, which is where Triton launches too."""
    own, others = torch.cuda.current_stream(), set()
    set_stream = torch._C._cuda_setStream

    def watched(*args: Any, **kwargs: Any) -> None:
        set_stream(*args, **kwargs)
        stream = torch.cuda.current_stream()
        if stream != own and stream not in others and not torch.cuda.is_current_stream_capturing():
            others.add(stream)
            action(stream)

    torch._C._cuda_setStream = watched
    try:
        yield others
    finally:
        torch._C._cuda_setStream = set_stream
        torch.cuda.set_stream(own)


class Cuda(Runtime):
    name = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise OpgaugeError(f"PyTorch {torch.__version__} sees no CUDA device; --device cpu needs none")
        self.device = torch.device("cuda", torch.cuda.current_device())

    def environment(self) -> Environment:
        details = software_details() | {
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
            "matmul_tf32": str(torch.backends.cuda.matmul.allow_tf32),
            "cudnn_tf32": str(torch.backends.cudnn.allow_tf32),
        }
        return Environment(
            device=self.name,
            hardware=torch.cuda.get_device_name(self.device),
            timer="CUDA events, held stream, cold L2",
            details=details,
        )

    def stopwatch(self) -> Stopwatch:
        return HeldStream(self._cache_filler)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        if torch.cuda.memory_reserved(self.device) > KEPT_CACHE_BYTES:
            torch.cuda.empty_cache()

    def delaying_side_work(self) -> AbstractContextManager[Collection[object]]:  # type: ignore[override]
        return _on_each_side_stream(lambda _: torch.cuda._sleep(SIDE_DELAY_CYCLES))

    @cached_property
    def _cache_filler(self) -> torch.Tensor:
        """Twice the L2, because its replacement policy is not strictly least recently used."""
        size = torch.cuda.get_device_properties(self.device).L2_cache_size
        return torch.empty(2 * size // 4, dtype=torch.int32, device=self.device)


class HeldStream(Stopwatch):
    """Keeps the stream busy while the host queues the work, so that no launch gap is timed.

    The hold is a spin of fixed length, not a wait for the host, so a call that synchronises cannot
    deadlock it. A sample counts only if the stream was still held when the call had been queued.
    """

    def __init__(self, cache_filler: torch.Tensor) -> None:
        self._cache_filler = cache_filler
        self._hold_cycles = FIRST_HOLD_CYCLES
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)

    def time(self, prepare: Callable[[], Work]) -> tuple[float, Work]:
        while True:
            work = prepare()
            torch.cuda._sleep(self._hold_cycles)
            self._cache_filler.zero_()
            self._start.record()
            # Another stream would otherwise start during the hold, and its work would go untimed.
            with _on_each_side_stream(lambda stream: stream.wait_event(self._start)):
                outputs = work()
            self._end.record()
            was_held = not self._start.query()
            self._end.synchronize()
            if was_held or self.caveat:
                return max(float(self._start.elapsed_time(self._end)) / 1e3, 1e-9), lambda: outputs  # noqa: B023
            self._hold_cycles *= 2
            if self._hold_cycles > LONGEST_HOLD_CYCLES:
                self._hold_cycles = FIRST_HOLD_CYCLES
                self.caveat = "waits for the device during the call, so its time includes launch gaps"
