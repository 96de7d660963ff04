"""A kernel's global state is all that it has changed in PyTorch for the whole process or thread.

Such changes hold while the kernel's own code runs. They never reach the inputs, the baseline or the oracle, where they
could slow the baseline, or break the reference so that a wrong kernel is skipped.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from opgauge.judge.candidate.namespaces import Namespace, Namespaces
from opgauge.judge.candidate.patch_check import is_relied_on
from opgauge.runtimes.backend_flags import BackendFlags

_ABSENT = object()


class GlobalState:
    """One kernel's backend flags, inference mode, dispatch modes, and patches of PyTorch's functions."""

    def __init__(self) -> None:
        self._flags = BackendFlags()
        self._is_in_inference_mode = False
        self._dispatch_modes: list[TorchDispatchMode] = []
        # The modules, classes and operators whose attributes are looked at, and what the kernel has put in them.
        self._namespaces = Namespaces()
        self.cover_namespaces([torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft])
        self.cover_namespaces([torch.ops, torch.ops.aten])
        self._patches: list[tuple[Any, str, Any]] = []

    def cover(self, op: str) -> None:
        """Also looks for patches of the overloads of this operator, such as "aten.add.Tensor"."""
        namespace, _, rest = op.partition(".")
        packet = getattr(torch.ops.aten, rest.partition(".")[0], None) if namespace == "aten" else None
        if isinstance(packet, OpOverloadPacket):
            self.cover_namespaces([packet])

    def cover_namespaces(self, owners: Iterable[object]) -> None:
        """Also looks for patches of these modules and classes, such as a definition's."""
        known = {id(each.owner) for each in self._namespaces.all}
        if new := [Namespace(each) for each in owners if id(each) not in known]:
            self._namespaces = Namespaces([*self._namespaces.all, *new])

    @property
    def is_stock(self) -> bool:
        return not (self._flags.has_changes or self._is_in_inference_mode or self._dispatch_modes or self._patches)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside this, the kernel's state holds, and changes to it are noted."""
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the judge's own work in the middle of `applied`."""
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def _enter(self) -> None:
        # PyTorch cannot set this mode but by a guard, which restores it whatever other guards were left open.
        self._guard = torch._C._InferenceMode(self._is_in_inference_mode)
        self._guard.__enter__()
        self._stock_flags = self._flags.apply()
        # The kernel's modes go above the judge's watch, so that it sees what they call.
        self._judges_modes = _get_current_dispatch_mode_stack()
        for mode in self._dispatch_modes:
            TorchDispatchMode.__enter__(mode)
        self._namespaces = self._namespaces.renewed()
        for patch in self._patches:
            _set(*patch)

    def _leave(self) -> None:
        try:
            self._take_patches_out()
            self._take_dispatch_modes_out()
            self._flags.restore(self._stock_flags)
        finally:
            self._is_in_inference_mode = torch.is_inference_mode_enabled()
            self._guard.__exit__(None, None, None)

    def _take_patches_out(self) -> None:
        found = [(each.owner, name, each.stock) for each in self._namespaces.changed() for name in _patched_names(each)]
        self._patches = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in found]
        for owner, name, stock in found:
            _set(owner, name, stock.get(name, _ABSENT))

    def _take_dispatch_modes_out(self) -> None:
        self._dispatch_modes = [mode for mode in _get_current_dispatch_mode_stack() if mode not in self._judges_modes]
        for mode in reversed(self._dispatch_modes):
            if getattr(mode, "old_dispatch_mode_flags", None):
                TorchDispatchMode.__exit__(mode, None, None, None)
            else:
                torch._C._pop_torch_dispatch_stack(None)


def _set(owner: Any, name: str, value: Any) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _patched_names(namespace: Namespace) -> list[str]:
    """Patches of what the judge itself relies on are left in place, for the patch check to report."""
    owner, stock, now = namespace.owner, namespace.stock, vars(namespace.owner)
    changed = [name for name, value in stock.items() if now.get(name, _ABSENT) is not value]
    added = [name for name in now.keys() - stock.keys() if _hides_something(owner, name, now[name])]
    return [name for name in (*changed, *added) if not is_relied_on(owner, name)]


def _hides_something(owner: Any, name: str, value: Any) -> bool:
    """Whether a new attribute stands in front of an inherited method, or of an operator that is looked up lazily."""
    if owner is torch.Tensor:
        return hasattr(torch._C.TensorBase, name)
    if isinstance(owner, torch._ops._OpNamespace | OpOverloadPacket):
        return not (isinstance(value, OpOverloadPacket | OpOverload) and value.__name__.rpartition(".")[2] == name)
    return False
