"""This is the candidate whose kernel runs in the judge's own process."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from opgauge.definitions.operators import Defined
from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.candidate.dispatch_watch import DispatchWatch
from opgauge.judge.candidate.errors import as_kernel_error
from opgauge.judge.candidate.global_state import GlobalState
from opgauge.judge.candidate.interface import KernelError, Observation, Patched, Sampler
from opgauge.judge.candidate.patch_check import PatchCheck
from opgauge.judge.candidate.stock_work import StockMeter, is_dense
from opgauge.judge.inputs.guards import are_intact
from opgauge.judge.inputs.inputs import Call
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.kernels.loaders import load_kernel
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.ops.operator import Function, Operator
from opgauge.records.job import Phase
from opgauge.records.kernel import Kernel
from opgauge.runtimes.runtime import Reading, Runtime, Work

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
        self.runtime, self.kernel = runtime, kernel
        self.state = GlobalState()
        # Seconds that the kernel's autotuner has spent waiting for the device.
        self.waited_s = 0.0
        self._scratch, self._enter = scratch, enter
        self._loaded: LoadedKernel | None = None
        self._built_for: Callable[[], Defined | None] = lambda: None
        self._older_threads = frozenset(threading.enumerate())

    @property
    def variant(self) -> str | None:
        return self._loaded.variant if self._loaded else None

    def load(self, defined: Defined | None = None) -> float:
        if self._loaded is not None and self._built_for() is defined:
            return 0.0
        began, waited_s = time.perf_counter(), self.waited_s
        self.runtime.has_user_kernel = not self.kernel.is_peer
        self.state.cover_namespaces(defined.namespaces if defined else ())
        with self.running(), self.tuning_alone():
            if self._loaded is None:
                importing: AbstractContextManager[Any] = defined.importing_kernel() if defined else nullcontext()
                with importing as shared_names:
                    self._loaded = load_kernel(self.kernel, self._scratch, shared_names)
        if defined is not None and self._loaded.entry is not None:
            if defined.original is not None and not self.kernel.runs_a_compiler:
                # An import does not wait for the device, but a module's weights go there.
                self._enter(Phase.KERNEL)
            with self.running(), self.tuning_alone():
                defined.build(self._loaded.entry, self._loaded.held)
        self._built_for = weakref.ref(defined) if defined else lambda: None
        return time.perf_counter() - began - (self.waited_s - waited_s)

    def require(self, op: str) -> None:
        assert self._loaded is not None
        self._loaded.require(op)

    def bind(self, operator: Operator) -> "InProcessKernel":
        assert self._loaded is not None
        function = self._loaded.function_for(operator)
        if operator.chain is not None and not self.kernel.is_peer:
            function = operator.chain.adapt(function)
        return InProcessKernel(self, function, operator)

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.unload()

    @contextmanager
    def patch_check(self, op: str) -> Iterator[None]:
        check = None if self.kernel.is_peer else PatchCheck(op)
        self.state.cover(op)
        try:
            yield
        finally:
            if check is not None and (replaced := check.undo_patches()):
                raise Patched(replaced)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the kernel's code: its own global state holds, and what it raises becomes a KernelError."""
        state: AbstractContextManager[None] = nullcontext() if self.kernel.is_peer else self.state.applied()
        with as_kernel_error(self.kernel), state:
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
            [] if self.kernel.is_peer else [each for each in threading.enumerate() if each not in self._older_threads]
        )


class InProcessKernel:
    """A loaded kernel's function for one operator."""

    def __init__(self, candidate: InProcessCandidate, function: Function, operator: Operator) -> None:
        self._candidate, self._function, self._operator = candidate, function, operator
        # What the last watched call left running.
        self._left: Literal["stream", "thread"] | None = None
        self.variant: str | None = None

    def call(self, call: Call, poison: int) -> Observation:
        candidate, runtime, meter = self._candidate, self._candidate.runtime, StockMeter(call.tensors)
        watch, is_peer = DispatchWatch(self._operator, runtime.device, poison, meter), candidate.kernel.is_peer
        older_threads = candidate.own_threads()
        try:
            with candidate.tuning_alone(), runtime.delaying_side_work() as streams:  # noqa: SIM117
                with watch.watching(), candidate.running():
                    began, waited_s = time.perf_counter(), candidate.waited_s
                    returned = self.stage(call)()
                    seconds = time.perf_counter() - began - (candidate.waited_s - waited_s)
        except KernelError as error:
            if not is_peer:
                error.stock_work = meter.result([], lambda: 0) if runtime.is_usable() else None
            raise
        finally:
            self.variant = candidate.variant
        outputs = [each for each in tree_leaves(returned) if isinstance(each, torch.Tensor) and is_dense(each)]
        has_left_stream = not is_peer and runtime.outlasts_caller(streams)
        is_late = self._changes_later([*outputs, *call.storages], has_side_streams=bool(streams))
        has_left_thread = any(each not in older_threads and not _is_pooled(each) for each in candidate.own_threads())
        left_before, self._left = self._left, "stream" if has_left_stream else "thread" if has_left_thread else None
        return Observation(
            returned=returned,
            seconds=seconds,
            delegated_to=watch.called,
            stock_work=None if is_peer else meter.result(outputs, lambda: self._matrix_flops(call, outputs)),
            late_work=("stream" if streams else "thread") if is_late else None,
            left_running=self._left if left_before else None,
            overran=not are_intact(watch.guards),
        )

    def call_unwatched(self, call: Call) -> object:
        with self._candidate.running():
            return self.stage(call)()

    def sampler(self) -> Sampler:
        candidate = self._candidate
        if candidate.kernel.is_peer:
            return FunctionSampler(self._function, candidate.runtime, around=partial(as_kernel_error, candidate.kernel))
        return _KernelSampler(self._function, candidate)

    def stage(self, call: Call) -> Work:
        """Use this, and the work that it gives, inside the candidate's `running`."""
        return self._candidate.runtime.stage(self._function, call.positional, call.keyword)

    def _matrix_flops(self, call: Call, outputs: list[torch.Tensor]) -> int:
        try:
            return self._operator.cost(self._operator.bind(call.positional, call.keyword), outputs).matrix_flops
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            # The outputs have not been checked yet, and it is for the checks to say what is wrong with them.
            return 0

    def _changes_later(self, tensors: list[torch.Tensor], *, has_side_streams: bool) -> bool:
        """Copies the results as the caller would find them, then waits for the kernel's other threads and streams."""
        threads = self._candidate.own_threads()
        at_return = [each.clone() for each in tensors] if threads or has_side_streams else []
        for thread in threads:
            thread.join(THREADS_SETTLE_S / len(threads))
        self._candidate.runtime.synchronize()
        return not all(map(same_values, at_return, tensors))


def _is_pooled(thread: threading.Thread) -> bool:
    """An executor starts its threads only as it needs them, so it may still grow in a later call."""
    return getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"


class _KernelSampler(FunctionSampler):
    """A sampler that times a kernel under its own global state, but makes each call's arguments outside that state."""

    def __init__(self, function: Function, candidate: InProcessCandidate) -> None:
        super().__init__(function, candidate.runtime, around=candidate.running)
        self._state = candidate.state

    def sample(self, arguments: Callable[[], Call]) -> Reading:
        return super().sample(arguments if self._state.is_stock else self._state.suspended()(arguments))
