"""This module takes timed samples of a function that runs in this process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import Function
from opgauge.runtimes.runtime import Reading, Runtime, Work


class FunctionSampler:
    """A sampler that times the baseline, or a kernel that is loaded here. `around` surrounds each call, untimed."""

    def __init__(
        self,
        function: Function,
        runtime: Runtime,
        *,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._function, self._runtime, self._around = function, runtime, around
        self._stopwatch = runtime.stopwatch()

    @property
    def caveat(self) -> str | None:
        return self._stopwatch.caveat

    def peak_bytes(self, call: Call) -> int | None:
        with self._around():
            return self._runtime.peak_bytes(lambda: call.run(self._function))

    def sample(self, arguments: Callable[[], Call]) -> Reading:
        def prepare() -> Work:
            call = arguments()
            return self._runtime.stage(self._function, call.positional, call.keyword)

        with self._around():
            return self._stopwatch.attempt(prepare)
