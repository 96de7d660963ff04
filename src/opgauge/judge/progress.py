"""Tells a worker's supervisor what a job is doing, so that a crash or a hang is blamed on the right party."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opgauge.records.job import Phase
from opgauge.runtimes.runtime import Runtime


class Progress:
    """The phase of one job. `enter` is told each phase before it starts, and may wait for the device.

    `announce` is told the arguments of a derived case, before the kernel gets a chance to crash on them.
    """

    def __init__(
        self,
        runtime: Runtime,
        enter: Callable[[Phase], None] = lambda _: None,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.phase = Phase.REFERENCE
        self.announce = announce
        self._runtime, self._enter = runtime, enter

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """A fault on the device surfaces only at a wait, so each phase ends with one."""
        self.phase = phase
        self._enter(phase)
        yield
        self._runtime.synchronize()

    def heartbeat(self) -> None:
        """Starts the timeout anew, in a phase that makes many calls."""
        self._enter(self.phase)
