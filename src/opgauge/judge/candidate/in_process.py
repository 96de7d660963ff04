"""The candidate whose kernel runs in the judge's own process."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.candidate.backend_flags import BackendFlags
from opgauge.judge.candidate.dispatch_watch import DispatchWatch
from opgauge.judge.candidate.errors import as_kernel_error
from opgauge.judge.candidate.interface import Observation, Patched, Sampler
from opgauge.judge.candidate.patch_check import PatchCheck
from opgauge.judge.inputs.inputs import Call
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.kernels.loaders import load_kernel
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.ops.operator import Function, Operator
from opgauge.records.job import Phase
from opgauge.records.kernel import Kernel
from opgauge.runtimes.runtime import Runtime

# How long other threads get to show that they were still working.
THREADS_SETTLE_S = 0.05


class InProcessCandidate:
    """A kernel that is loaded here, from a snapshot written in `scratch`. A built-in peer is not suspected of tricks.

    An autotuner that shared the device would choose by other workers' noise. So when the kernel starts to time
    something, `enter` is given the tuning phase, and returns once this worker has the device alone.
    """

    def __init__(
        self, kernel: Kernel, runtime: Runtime, scratch: Path, enter: Callable[[Phase], None] = lambda _: None
    ) -> None:
        self.runtime = runtime
        # Seconds that the kernel's autotuner has spent waiting for the device.
        self.waited_s = 0.0
        self._kernel, self._scratch, self._enter = kernel, scratch, enter
        self._loaded: LoadedKernel | None = None
        self._flags = BackendFlags()
        self._older_threads = frozenset(threading.enumerate())

    def load(self) -> float:
        if self._loaded is not None:
            return 0.0
        began, waited_s = time.perf_counter(), self.waited_s
        with self.running(), self.tuning_alone():
            self._loaded = load_kernel(self._kernel, self._scratch)
        return time.perf_counter() - began - (self.waited_s - waited_s)

    def require(self, op: str) -> None:
        assert self._loaded is not None
        self._loaded.require(op)

    def bind(self, operator: Operator) -> "_BoundKernel":
        assert self._loaded is not None
        return _BoundKernel(self, self._loaded.function_for(operator), operator)

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.unload()

    @contextmanager
    def patch_check(self, op: str) -> Iterator[None]:
        check = None if self._kernel.is_peer else PatchCheck(op)
        try:
            yield
        finally:
            if check is not None and (replaced := check.undo_patches()):
                raise Patched(replaced)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the kernel's code: its own backend flags hold, and what it raises becomes a KernelError."""
        flags: AbstractContextManager[None] = nullcontext() if self._kernel.is_peer else self._flags.applied()
        with as_kernel_error(self._kernel), flags:
            yield

    def tuning_alone(self) -> AbstractContextManager[None]:
        has_device = False

        def take_device() -> None:
            nonlocal has_device
            if not has_device:
                self.runtime.synchronize()
                began = time.perf_counter()
                self._enter(Phase.TUNING)
                has_device, self.waited_s = True, self.waited_s + time.perf_counter() - began

        return self.runtime.noticing_timers(take_device)

    def own_threads(self) -> list[threading.Thread]:
        """Those that were there before the kernel was loaded are not its own, and no call waits for them."""
        return (
            [] if self._kernel.is_peer else [each for each in threading.enumerate() if each not in self._older_threads]
        )


class _BoundKernel:
    """A loaded kernel's function for one operator."""

    def __init__(self, candidate: InProcessCandidate, function: Function, operator: Operator) -> None:
        self._candidate, self._function, self._operator = candidate, function, operator

    def call(self, call: Call, poison: int) -> Observation:
        candidate, watch = self._candidate, DispatchWatch(self._operator.dispatcher_names, poison)
        with candidate.running(), candidate.tuning_alone(), candidate.runtime.delaying_side_work() as streams, watch:
            began, waited_s = time.perf_counter(), candidate.waited_s
            returned = self._run(call)
            seconds = time.perf_counter() - began - (candidate.waited_s - waited_s)
        is_late = self._changes_later([*tree_leaves(returned), *call.storages], has_side_streams=bool(streams))
        return Observation(
            returned=returned,
            seconds=seconds,
            delegated_to=watch.called,
            late_work=("stream" if streams else "thread") if is_late else None,
            overran=not all(guard.is_intact() for guard in watch.guards),
        )

    def call_unwatched(self, call: Call) -> object:
        with self._candidate.running():
            return self._run(call)

    def sampler(self) -> Sampler:
        return FunctionSampler(self._function, self._candidate.runtime, around=self._candidate.running)

    def _run(self, call: Call) -> object:
        return self._candidate.runtime.stage(self._function, call.positional, call.keyword)()

    def _changes_later(self, results: list[object], *, has_side_streams: bool) -> bool:
        """Copies the results as the caller would find them, then waits for the kernel's other threads and streams."""
        threads = self._candidate.own_threads()
        tensors = [each for each in results if isinstance(each, torch.Tensor) and _is_dense(each)]
        at_return = [each.clone() for each in tensors] if threads or has_side_streams else []
        for thread in threads:
            thread.join(THREADS_SETTLE_S / len(threads))
        self._candidate.runtime.synchronize()
        return not all(map(same_values, at_return, tensors))


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
