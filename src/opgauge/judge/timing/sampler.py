"""This module takes timed samples of a function that runs in this process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from opgauge.judge.candidate.errors import describe, is_out_of_memory
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import Function
from opgauge.runtimes.runtime import Graph, Reading, Runtime, Staged, Work


class CaptureFailed(Exception):
    """This is raised if a function that can be called cannot be captured in a graph. The process may be harmed."""


class FunctionSampler:
    """A sampler that times the baseline, or a kernel that is loaded here. `around` surrounds each call, untimed.

    If the runtime replays calls, the first sample captures the function, and every sample times that graph. So the
    arguments must always have the same addresses.
    """

    def __init__(
        self,
        function: Function,
        runtime: Runtime,
        *,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._function, self._runtime, self._around = function, runtime, around
        self._stopwatch = runtime.stopwatch()
        self._graph: Graph | None = None

    @property
    def caveat(self) -> str | None:
        return self._stopwatch.caveat

    def peak_bytes(self, call: Call) -> int | None:
        with self._around():
            return self._runtime.peak_bytes(lambda: call.run(self._function))

    def sample(self, arguments: Callable[[], Call]) -> Reading:
        if self._runtime.replays and self._graph is None:
            self._graph = self._capture(arguments)

        def prepare() -> Work:
            call = arguments()
            return self._stage(call) if self._graph is None else self._graph.stage()

        with self._around():
            return self._stopwatch.attempt(prepare)

    def _stage(self, call: Call) -> Work:
        return self._runtime.stage(self._function, call.positional, call.keyword)

    def _capture(self, arguments: Callable[[], Call]) -> Graph:
        graph = self._runtime.graph()
        with self._around():
            graph.warm_up(partial(self._stage, arguments()))
        try:
            with self._around():
                graph.capture(partial(self._stage, arguments()), has_preparation=isinstance(self._function, Staged))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CaptureFailed(describe(error)) from None
        return graph
