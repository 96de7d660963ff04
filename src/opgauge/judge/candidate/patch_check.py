"""The patch check notices when a kernel replaces part of the judge, a timer, a comparison or the operator itself."""

import operator
import statistics
import sys
import time
from functools import lru_cache
from typing import Any

import torch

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
        # Whole copies of each namespace, which are far quicker to make and to compare than their entries one by one.
        self._own = [(owner, vars(owner).copy()) for owner in _own_modules_and_classes(len(sys.modules))]
        self._others = [
            (owner, name, vars(owner).get(name, _ABSENT)) for owner, listed in _RELIED_ON for name in listed.split()
        ]
        namespace, _, rest = op.partition(".")
        self._op = f"{namespace}::{rest.removesuffix('.default')}"
        self._registered = self._registrations()

    def undo_patches(self) -> str | None:
        """What was replaced, if anything. It is put back, so that the judge can finish."""
        suspects = [
            (owner, name, original)
            for owner, before in self._own
            if len(now := vars(owner)) != len(before) or not all(map(operator.is_, now.values(), before.values()))
            for name, original in before.items()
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
def _own_modules_and_classes(imported: int) -> list[Any]:
    """`imported` is the number of modules in the process, so that the list is made again when there are more."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_OWN_MODULES)]
    values = ((module, each) for module in modules for each in vars(module).values())
    return [
        *modules,
        *(each for module, each in values if isinstance(each, type) and each.__module__ == module.__name__),
    ]
