"""The patch check notices when a kernel replaces part of the judge, a timer, a comparison or the operator itself."""

import statistics
import sys
import time
from functools import lru_cache
from typing import Any

import torch

from opgauge.judge.candidate.namespaces import Namespace, Namespaces

_OWN_MODULES = tuple(f"opgauge.{name}" for name in ("definitions", "judge", "kernels", "ops", "runtimes", "stats"))
_RELIED_ON: list[tuple[Any, str]] = [
    (time, "perf_counter perf_counter_ns monotonic time"),
    (statistics, "median"),
    (torch, "equal allclose isclose where"),
    (torch.testing, "assert_close"),
    (torch.Tensor, "__eq__ __gt__ __sub__ __truediv__ abs max sum isnan to"),
    (torch.cuda, "synchronize Event _sleep"),
    (torch.cuda.Event, "record elapsed_time synchronize query"),
]
_ABSENT = object()


def is_relied_on(owner: object, name: str) -> bool:
    return any(each is owner and name in listed.split() for each, listed in _RELIED_ON)


class PatchCheck:
    """A record of the functions that the judge relies on, made before a kernel's code runs."""

    def __init__(self, op: str) -> None:
        latest = _own_namespaces(len(sys.modules))
        self._own = latest[0] = latest[0].renewed()
        self._others = [
            (owner, name, vars(owner).get(name, _ABSENT)) for owner, listed in _RELIED_ON for name in listed.split()
        ]
        namespace, _, rest = op.partition(".")
        self._op = f"{namespace}::{rest.removesuffix('.default')}"
        self._registered = self._registrations()

    def undo_patches(self) -> str | None:
        """What was replaced, if anything. It is put back, so that the judge can finish."""
        suspects = [
            (each.owner, name, original)
            for each in self._own.changed()
            for name, original in each.stock.items()
            if not name.startswith("__")
        ]
        changed = [each for each in (*suspects, *self._others) if vars(each[0]).get(each[1], _ABSENT) is not each[2]]
        for owner, name, original in changed:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        if changed:
            return ", ".join(f"{owner.__name__}.{name}" for owner, name, _ in changed)
        return None if self._registrations() == self._registered else f"PyTorch's own implementation of {self._op}"

    def _registrations(self) -> list[str]:
        dump = torch._C._dispatch_dump(self._op) if self._op.startswith("aten::") else ""
        return [line for line in dump.splitlines() if line.startswith(("CPU", "CUDA", "Composite", "Autograd"))]


@lru_cache(maxsize=1)
def _own_namespaces(imported: int) -> list[Namespaces]:
    """Those of the judge's modules and classes, as the one item of a list that its users keep up to date.

    `imported` is the number of modules in the process, so that the list is made again when there are more.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_OWN_MODULES)]
    values = ((module, each) for module in modules for each in vars(module).values())
    classes = (each for module, each in values if isinstance(each, type) and each.__module__ == module.__name__)
    return [Namespaces(map(Namespace, (*modules, *classes)))]
