"""The runtime for kernels that run on an NVIDIA GPU through PyTorch."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from opgauge.host.disturbances import DisturbanceWatch
from opgauge.host.gpus import ComputeMode, gpu_status, mig_instance
from opgauge.host.limits import HostLimits
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment
from opgauge.records.timers import TimingMethod
from opgauge.runtimes.cuda_driver import wait_for_word
from opgauge.runtimes.cuda_graph import CudaGraph
from opgauge.runtimes.cuda_timers import CuptiTimer, EventTimer
from opgauge.runtimes.cupti import CuptiError
from opgauge.runtimes.held_stream import HeldStream
from opgauge.runtimes.runtime import Graph, Runtime, Stopwatch, Work, software_details
from opgauge.runtimes.side_streams import on_each_side_stream, remove_wrappers

# A side stream is held up for about 20 ms, so that work which the caller's stream does not wait for is sure to be late.
SIDE_DELAY_CYCLES = 40_000_000
# The GPU memory that one worker needs for its context and a usual case.
WORKER_BYTES = 4 * 2**30
# A case may take this share of the host's free memory. Its needs are estimated, and nothing caps a GPU's worker.
HOST_SHARE = 0.7
# If this many empty launches in a row each take this long, another process has the GPU.
PROBES, LEAST_SLICE_S = 3, 500e-6


class Cuda(Runtime):
    """The current CUDA device, on which calls are timed by `method`."""

    name = "cuda"
    has_slow_waits = True
    resolution_s = 0.2e-6

    def __init__(self, method: TimingMethod | None = None) -> None:
        if not torch.cuda.is_available():
            raise OpgaugeError(f"PyTorch {torch.__version__} sees no CUDA device; --device cpu needs none")
        self.device = torch.device("cuda", torch.cuda.current_device())
        uuid = str(torch.cuda.get_device_properties(self.device).uuid)
        # CUDA may give all the MIG instances of a GPU that GPU's UUID, but they need not take turns.
        instance = mig_instance(self.device.index)
        self.serial = (instance or uuid).replace("/", "-")
        self._uuid = instance or f"GPU-{uuid}"
        self._driver, compute_mode = gpu_status(self._uuid)
        if compute_mode is ComputeMode.PROHIBITED:
            raise OpgaugeError(
                "the GPU's compute mode is `prohibited`, so no process may use it; --device cpu needs no GPU"
            )
        self.is_exclusive = compute_mode is ComputeMode.EXCLUSIVE
        self.method, self._timer = self._open_timer(method or TimingMethod())
        self.replays = self.method.cuda_graph
        self._watch: DisturbanceWatch | None = None
        # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which NVIDIA's containers set, would make a float32 product a TF32 one.
        torch.backends.cuda.matmul.allow_tf32 = False

    def environment(self) -> Environment:
        matmul = torch.backends.cuda.matmul
        details = software_details() | {
            "driver": self._driver,
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
            "matmul_tf32": str(matmul.allow_tf32),
            "cudnn_tf32": str(torch.backends.cudnn.allow_tf32),
            "float16_reduction": str(matmul.allow_fp16_reduced_precision_reduction),
            "bfloat16_reduction": str(matmul.allow_bf16_reduced_precision_reduction),
        }
        return Environment(
            device=self.name,
            hardware=torch.cuda.get_device_name(self.device),
            timer=str(self.method),
            details=details,
        )

    def stopwatch(self) -> Stopwatch:
        filler = None if self.method.warm_cache else self._cache_filler
        stream = torch.cuda.current_stream(self.device)
        return HeldStream(stream, filler, self._timer, suspects_tricks=self.has_user_kernel)

    def rest_timer(self) -> None:
        self._timer.rest()
        remove_wrappers()

    def graph(self) -> Graph:
        return CudaGraph(self._capture_stream)

    def watch_for_disturbances(self, roster: Path, pids: Collection[int]) -> None:
        self._watch = self._watch or DisturbanceWatch(self._uuid)
        for pid in pids:
            self._watch.enrol(roster, pid)

    def disturbances(self, sampled_s: float) -> dict[str, str]:
        return self._watch.warnings(sampled_s) if self._watch else {}

    def free_bytes(self) -> int:
        reserved, allocated = self._pool_bytes()
        return torch.cuda.mem_get_info(self.device)[0] + reserved - allocated

    def spare_host_bytes(self) -> int:
        return 0 if self.has_contention else int(HostLimits().free_bytes() * HOST_SHARE)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_bytes(self, work: Work) -> int:
        before = self._pool_bytes()[1]
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def is_busy_elsewhere(self) -> bool:
        """Processes take turns on a GPU, so each launch then waits for the end of another's time slice."""

        def wait_s() -> float:
            began = time.perf_counter()
            torch.cuda._sleep(0)
            self.synchronize()
            return time.perf_counter() - began

        return all(wait_s() > LEAST_SLICE_S for _ in range(PROBES))

    def hold_until(self, word: torch.Tensor, value: int) -> None:
        wait_for_word(word.data_ptr(), value, torch.cuda.current_stream(self.device))

    def room_for_workers(self) -> int:
        return max(int(torch.cuda.get_device_properties(self.device).total_memory) // WORKER_BYTES, 1)

    def release_memory(self, *, keeping_bytes: int) -> None:
        if self._pool_bytes()[0] > keeping_bytes:
            torch.cuda.empty_cache()

    @contextmanager
    def delaying_side_work(self) -> Iterator[Collection[object]]:
        own = torch.cuda.current_stream(self.device)
        try:
            with on_each_side_stream(own, lambda _: torch.cuda._sleep(SIDE_DELAY_CYCLES)) as streams:
                yield streams
        finally:
            remove_wrappers()

    def outlasts_caller(self, streams: Collection[Any]) -> bool:
        # A graph's capture enters a stream but runs nothing there, so it has no reason to wait for it.
        if others := set(streams) - {torch.cuda.graph.default_capture_stream}:
            torch.cuda.current_stream(self.device).synchronize()
        return not all(each.query() for each in others)

    @contextmanager
    def noticing_timers(self, notice: Callable[[], None]) -> Iterator[None]:
        event: Any = torch.cuda.Event
        make = vars(event)["__new__"]

        def watched(cls: type, enable_timing: bool = False, *args: Any, **kwargs: Any) -> Any:
            if enable_timing and not torch.cuda.is_current_stream_capturing():
                notice()
            return make(cls, enable_timing, *args, **kwargs)

        event.__new__ = staticmethod(watched)
        try:
            yield
        finally:
            event.__new__ = make

    def working_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [dtype]

    def product(self, size: int, dtype: torch.dtype, *, as_convolution: bool) -> tuple[Work, int]:
        multiply, flops = super().product(size, dtype, as_convolution=as_convolution)
        if not (as_convolution and dtype is torch.float32):
            return multiply, flops
        matmul = torch.backends.cuda.matmul

        def at_cudnns_precision() -> None:
            before, matmul.allow_tf32 = matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            try:
                multiply()
            finally:
                matmul.allow_tf32 = before

        return at_cudnns_precision, flops

    def _open_timer(self, method: TimingMethod) -> tuple[TimingMethod, EventTimer]:
        """The method with its timer named. Only the default gives way to events, and then every result says why."""
        if method.timer == "events":
            return method, EventTimer()
        try:
            return structs.replace(method, timer="cupti"), CuptiTimer()
        except CuptiError as error:
            if method.timer is not None:
                raise OpgaugeError(f"--timer cupti cannot start: {error}") from None
            self.timer_warning = f"it is timed by CUDA events, which add about 2.4 us, since CUPTI failed: {error}"
            return structs.replace(method, timer="events"), EventTimer()

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @cached_property
    def _cache_filler(self) -> torch.Tensor:
        """The buffer whose writing flushes the L2. It is twice as large, since eviction is not strictly by age."""
        size = torch.cuda.get_device_properties(self.device).L2_cache_size
        return torch.empty(2 * size // 4, dtype=torch.int32, device=self.device)

    def _pool_bytes(self) -> tuple[int, int]:
        """The bytes that PyTorch's allocator has reserved, and those that it has handed out."""
        # `memory_reserved` flattens every statistic, which takes longer than most kernels.
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return statistics["reserved_bytes"]["all"]["current"], statistics["allocated_bytes"]["all"]["current"]
