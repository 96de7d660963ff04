"""Installs kernels, and takes them out again."""

import logging
import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from opgauge.deploy.call_key import CallKey, call_key
from opgauge.deploy.evidence import Evidence
from opgauge.deploy.router import Installed, Router
from opgauge.kernels.loaders import load_kernel
from opgauge.kernels.peers import find_peer
from opgauge.kernels.selection import KernelSet
from opgauge.kernels.snapshot import with_original_paths
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel
from opgauge.runtimes import hardware_name
from opgauge.runtimes.backend_flags import BackendFlags

log = logging.getLogger(__name__)


class Route(NamedTuple):
    """Where some calls of an operator went: to a kernel, or to "aten" for the reason given."""

    op: str
    kernel: str
    reason: str
    calls: int


class Session:
    """Kernels that are in the dispatcher until `close`."""

    def __init__(
        self,
        kernels: str | os.PathLike[str],
        run: str | os.PathLike[str] | None,
        device: str | None,
        ops: Sequence[str],
    ) -> None:
        if find_peer(kernels):
            raise OpgaugeError(f"{kernels} is a peer to compare with, and cannot be enabled")
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
            raise OpgaugeError(f"kernels can be enabled on cpu, or on cuda where PyTorch sees one; not on {device}")
        self._evidence = None if run is None else Evidence(Path(run), device, hardware_name(device))
        self._device, self._key = device, device.upper()
        self._routers: dict[str, Router] = {}
        self._library: torch.library.Library | None = None
        self._loaded = ExitStack()
        # By operator and kernel, why each that was found is not installed.
        self.left_out: dict[tuple[str, str], str] = {}

        kernel_set, known = KernelSet(kernels), _aten_names()
        assigned = {
            op: usable
            for op, usable in kernel_set.assign(known, device).items()
            if not ops or any(part.lower() in op.lower() for part in ops)
        }
        if unused := kernel_set.unused_folders(known):
            log.warning("not enabled, since no ATen operator has their names: %s", unused)
        if not assigned:
            raise OpgaugeError(f"nothing to enable: {kernels} has no {device} kernel for such an ATen operator")
        try:
            for op, candidates in assigned.items():
                self._prepare(op, candidates)
            self._install()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._library is not None

    @property
    def routes(self) -> list[Route]:
        """Where the calls went so far. An operator with no kernel installed is not watched."""
        return [
            Route(op, kernel, reason, calls)
            for op, router in sorted(self._routers.items())
            for (kernel, reason), calls in router.counts.most_common()
        ]

    def close(self) -> None:
        if self._library is not None:
            self._library._destroy()
            self._library = None
        self._loaded.close()

    def _prepare(self, op: str, candidates: list[Kernel]) -> None:
        function, usable = _function(op), []
        for kernel in candidates:
            if objection := self._objection(op, function, kernel):
                self.left_out[op, kernel.name] = objection
            else:
                usable.append(kernel)
        if not usable:
            return
        if self._evidence is None:
            usable = [kernel for kernel in usable if not kernel.is_compiled] or usable
            if len(usable) > 1:
                names = ", ".join(kernel.name for kernel in usable)
                raise OpgaugeError(f"{op} has several kernels ({names}): give a run to choose by, or one file")
            self._routers[op] = Router(function, self._key, self._load(usable[0], op))
            return
        best: dict[CallKey, tuple[float, Installed]] = {}
        for kernel in usable:
            installed = self._load(kernel, op)
            if tolerance := self._evidence.needed_tolerance(op, kernel):
                log.warning("%s is approximate: it passed %s only under --tolerance %g", kernel.name, op, tolerance)
            for args, cost_s in self._evidence.wins(op, kernel).items():
                arguments = parse_arguments(args)
                key = call_key(function, arguments.positional, arguments.keyword)
                if key not in best or cost_s < best[key][0]:
                    best[key] = cost_s, installed
        self._routers[op] = Router(function, self._key, {key: each for key, (_, each) in best.items()})

    def _objection(self, op: str, function: Any, kernel: Kernel) -> str | None:
        has_kernel = function.has_kernel_for_dispatch_key
        keys = torch._C.DispatchKey
        if has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(getattr(keys, self._key)):
            return "PyTorch differentiates this operator through its parts, so a kernel would lose its gradient"
        return self._evidence.objection(op, kernel) if self._evidence else None

    def _load(self, kernel: Kernel, op: str) -> Installed:
        flags, scratch = (
            BackendFlags(),
            Path(self._loaded.enter_context(tempfile.TemporaryDirectory(prefix="opgauge-"))),
        )
        try:
            with flags.applied():
                loaded = load_kernel(kernel, scratch)
        except Exception as error:
            cause = with_original_paths(f"{type(error).__name__}: {error}", kernel, scratch)
            raise OpgaugeError(f"{kernel.path}: it does not import: {cause}") from error
        self._loaded.callback(loaded.unload)
        function = loaded.function_for(find_operator(op, Arguments([], {}), self._device))
        # As when it was judged, what it set holds for its own calls only.
        return Installed(kernel.name, flags.applied()(function) if flags.has_changes else function)

    def _install(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, router in self._routers.items():
                self._library.impl(_function(op), router, self._key, with_keyset=True)


_latest: Session | None = None


def open_session(
    kernels: str | os.PathLike[str], run: str | os.PathLike[str] | None, device: str | None, ops: Sequence[str]
) -> Session:
    global _latest
    if _latest is not None and _latest.is_open:
        raise OpgaugeError("kernels are enabled already; call opgauge.disable() first")
    _latest = Session(kernels, run, device, [part.strip() for part in ops if part.strip()])
    return _latest


def close_session() -> None:
    if _latest is not None:
        _latest.close()


def _aten_names() -> list[str]:
    """As cases give them, without those that write to an `out` argument."""
    names = (each.partition("::") for each in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for namespace, _, name in names if namespace == "aten")
    return [f"aten.{packet}.{overload or 'default'}" for packet, _, overload in parts if not overload.endswith("out")]


def _function(op: str) -> Any:
    return attrgetter(op)(torch.ops)
