"""Installs kernels, and takes them out again."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import torch

from opgauge.deploy.choosing import Chooser
from opgauge.deploy.dispatcher import Routers
from opgauge.deploy.loading import Loader
from opgauge.deploy.placement import Placement
from opgauge.deploy.router import Counts
from opgauge.kernels.peers import find_peer
from opgauge.records.errors import OpgaugeError
from opgauge.store.tuning import read_tuning


class Route(NamedTuple):
    """Where some calls of an operator went: to a kernel, or to "aten" for the reason given."""

    op: str
    kernel: str
    reason: str
    calls: int


class Session:
    """Kernels that are installed until `close`."""

    def __init__(
        self,
        kernels: str | os.PathLike[str],
        run: str | os.PathLike[str] | None,
        device: str | None,
        ops: Sequence[str],
    ) -> None:
        if find_peer(kernels):
            raise OpgaugeError(f"{kernels} is a peer to compare with, and cannot be enabled")
        tuning = None if run is None else read_tuning(Path(run))
        is_for_cpu = not torch.cuda.is_available() or (tuning is not None and tuning.device == "cpu")
        device = device or ("cpu" if is_for_cpu else "cuda")
        if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
            raise OpgaugeError(f"kernels can be enabled on cpu, or on cuda where PyTorch sees one; not on {device}")
        chooser, loader = Chooser(kernels, device, ops), Loader(device)
        # By operator and kernel, why each that was found is not installed.
        self.left_out = chooser.left_out
        self._counts: Callable[[], Mapping[str, Counts]] = dict
        with ExitStack() as stack:
            stack.callback(loader.close)
            if run is None:
                routers = Routers({op: loader.aten_kernel(each, op) for op, each in chooser.unjudged().items()}, device)
                self._counts = lambda: routers.counts
                stack.enter_context(routers.installed())
            elif placements := chooser.tuned(Path(run), tuning) if tuning else chooser.winners(Path(run)):
                self._deploy(placements, loader, stack)
            self._installed: ExitStack | None = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._installed is not None

    @property
    def routes(self) -> list[Route]:
        """Where the calls went so far. An operator with no kernel installed is not watched."""
        return [
            Route(op, kernel, reason, calls)
            for op, counts in sorted(self._counts().items())
            for (kernel, reason), calls in counts.most_common()
        ]

    def close(self) -> None:
        if self._installed is not None:
            installed, self._installed = self._installed, None
            installed.close()

    def _deploy(self, placements: Sequence[Placement], loader: Loader, stack: ExitStack) -> None:
        # This imports the compiler, which takes seconds.
        from opgauge.deploy.deployment import Deployment
        from opgauge.deploy.inductor import forget_compiled_code

        deployment = Deployment(placements, loader)
        self.left_out |= deployment.limits
        self._counts = lambda: deployment.counts
        forget_compiled_code()
        stack.callback(forget_compiled_code)
        stack.enter_context(deployment.installed())


_latest: Session | None = None


def open_session(
    kernels: str | os.PathLike[str], run: str | os.PathLike[str] | None, device: str | None, ops: Sequence[str]
) -> Session:
    global _latest
    require_disabled()
    _latest = Session(kernels, run, device, [part.strip() for part in ops if part.strip()])
    return _latest


def require_disabled() -> None:
    if _latest is not None and _latest.is_open:
        raise OpgaugeError("kernels are enabled already; call opgauge.disable() first")


def close_session() -> None:
    if _latest is not None:
        _latest.close()
