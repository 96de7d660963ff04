"""A call that is captured once in a CUDA graph, and then replayed as an inference server would."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from opgauge.runtimes.runtime import Graph, Work


class CudaGraph(Graph):
    """A graph that is captured on `stream`, since the default stream cannot be. It is replayed on the current one."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._preparation: torch.cuda.CUDAGraph | None = None
        self._call = torch.cuda.CUDAGraph()
        self._work: Work | None = None
        self._outputs: object = None

    def warm_up(self, stage: Callable[[], Work]) -> None:
        # Libraries keep a workspace for each stream, and cannot all make one during a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            stage()()
        torch.cuda.synchronize()

    def capture(self, stage: Callable[[], Work], *, has_preparation: bool) -> None:
        torch.cuda.synchronize()
        if has_preparation:
            self._preparation = torch.cuda.CUDAGraph()
        # The work holds the inputs, whose memory must last as long as the graph.
        self._work = self._captured(self._preparation, stage) if self._preparation else stage()
        self._outputs = self._captured(self._call, self._work, self._preparation.pool() if self._preparation else None)

    def stage(self) -> Work:
        if self._preparation is not None:
            self._preparation.replay()
        return self._replay

    def _replay(self) -> object:
        self._call.replay()
        return self._outputs

    def _captured(self, graph: torch.cuda.CUDAGraph, work: Work, pool: Any = None) -> Any:
        """`torch.cuda.graph` would empty the allocator's cache each time, and hide the error that broke a capture."""
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            # A view launches nothing.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_begin(pool=pool)
            try:
                returned = work()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return returned
