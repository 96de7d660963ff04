"""Loads kernels and definitions into the user's own process."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from opgauge.definitions.calling import Implementation
from opgauge.definitions.loading import load_definition
from opgauge.definitions.modules import Instance
from opgauge.definitions.operators import Defined
from opgauge.deploy.patterns.reference import Call, Reference
from opgauge.deploy.router import Installed
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.loaders import load_kernel
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.snapshot import with_original_paths
from opgauge.ops import find_operator
from opgauge.records.arguments import Arguments
from opgauge.records.case import Case
from opgauge.records.definition import Definition
from opgauge.records.errors import OpgaugeError, Unjudgeable
from opgauge.records.kernel import Kernel
from opgauge.runtimes.backend_flags import BackendFlags


class Loader:
    """What has been loaded stays so until `close`, and is loaded only once."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._stack = ExitStack()
        self._kernels: dict[tuple[str, str], Installed] = {}
        self._binders: dict[tuple[str, str], Callable[[Call], Installed]] = {}
        self._references: dict[str, Reference] = {}

    def close(self) -> None:
        self._stack.close()

    def aten_kernel(self, kernel: Kernel, op: str) -> Installed:
        if (key := (kernel.digest, op)) not in self._kernels:
            loaded, flags = self._load(kernel, {})
            function = loaded.function_for(find_operator(op, Arguments([], {}), self.device))
            self._kernels[key] = _installed(kernel, function, flags)
        return self._kernels[key]

    def reference(self, definition: Definition) -> Reference:
        if definition.digest not in self._references:
            try:
                defined = Defined(load_definition(definition, self._scratch()), torch.device(self.device))
            except Unjudgeable as error:
                raise OpgaugeError(str(error)) from error
            self._references[definition.digest] = Reference(defined)
        return self._references[definition.digest]

    def fused_kernel(self, kernel: Kernel, case: Case) -> Callable[[Call], Installed]:
        """Given a call like this case's, it gives the kernel as a function of that call's tensors."""
        assert case.definition is not None
        if (key := (kernel.digest, case.definition.digest)) in self._binders:
            return self._binders[key]
        defined = self.reference(case.definition).defined
        with defined.importing_kernel() as names:
            loaded, flags = self._load(kernel, names)
        # Only a C++ kernel needs the operator, for the order of its parameters.
        entry = loaded.entry or loaded.function_for(defined.case(case).recorded)
        defined.build(entry)
        replayed = _replayed_of(kernel, entry)

        def bind(call: Call) -> Installed:
            own = defined.implementation(entry, len(call.example.positional) + len(call.example.keyword))
            return _installed(kernel, _of_tensors(own, call), flags)._replace(replayed=replayed)

        self._binders[key] = bind
        return bind

    def _load(self, kernel: Kernel, shared_names: Mapping[str, Any]) -> tuple[LoadedKernel, BackendFlags]:
        flags, scratch = BackendFlags(), self._scratch()
        try:
            with flags.applied():
                loaded = load_kernel(kernel, scratch, shared_names)
        except Exception as error:
            cause = with_original_paths(f"{type(error).__name__}: {error}", kernel, scratch)
            raise OpgaugeError(f"{kernel.path}: it does not import: {cause}") from error
        self._stack.callback(loaded.unload)
        return loaded, flags

    def _scratch(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="opgauge-")))


def _of_tensors(own: Implementation, like: Call) -> Callable[..., Any]:
    if isinstance(own.function, torch.nn.Module) and own.instance is not None:
        return partial(_call_module, own.function, own.instance, like)
    if like.weights and not own.passed_weights:
        return _decline
    return like.bound(own.function, own.passed_weights)


def _call_module(module: torch.nn.Module, instance: Instance, like: Call, *tensors: torch.Tensor) -> Any:
    call = like.with_tensors(tensors)
    example, named = call.example, instance.named_from(call.weights)
    return torch.func.functional_call(module, named, example.positional, dict(example.keyword))


def _decline(*_: torch.Tensor) -> NoReturn:
    raise NotImplementedError("it cannot be given the model's weights")


def _replayed_of(kernel: Kernel, entry: Any) -> Any:
    """Each kernel is imported with its own copy of the library's helpers, and only that copy hears of its launches."""
    if not Path(kernel.path or "").is_relative_to(LIBRARY):
        return None
    return getattr(sys.modules.get(f"{entry.__module__.partition('.')[0]}._common.replay"), "replayed", None)


def _installed(kernel: Kernel, function: Any, flags: BackendFlags) -> Installed:
    """As when it was judged, what it set holds for its own calls only."""
    return Installed(kernel.name, flags.applied()(function) if flags.has_changes else function)
