"""Stands in for one operator in the dispatcher, and sends each call to a kernel or to ATen."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opgauge.deploy.call_key import CallKey, call_key, quick_key
from opgauge.deploy.numbers import with_numbers_as_tensors

# Past this many different calls of one operator, what was decided for them is forgotten.
MOST_DECISIONS = 4096
ATEN = "aten"
_NUMBERS = frozenset({bool, int, float, complex})


class Installed(NamedTuple):
    """A loaded kernel that calls can be sent to."""

    name: str
    function: Callable[..., Any]


class _Thread(threading.local):
    is_in_kernel = False


_thread = _Thread()


class Router:
    """One operator's entry in the dispatcher. `kernels` is the kernel for every call, or for each call that has one."""

    def __init__(self, function: Any, key: str, kernels: Installed | dict[CallKey, Installed]) -> None:
        # By destination and reason.
        self.counts: Counter[tuple[str, str]] = Counter()
        self._function, self._kernels = function, kernels
        self._stock: Any = torch.library.get_kernel(function, key)
        self._tensor_positions = [
            at for at, each in enumerate(function._schema.arguments) if "Tensor" in str(each.type)
        ]
        self._decisions: dict[Any, Installed | None] = {}

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # A kernel was judged with ATen behind whatever it calls.
        if not _thread.is_in_kernel:
            kernel = (
                self._kernels if isinstance(self._kernels, Installed) else self._choose(self._kernels, args, kwargs)
            )
            if kernel is None:
                self.counts[ATEN, "no kernel won this case"] += 1
            else:
                _thread.is_in_kernel = True
                try:
                    result = kernel.function(*args, **kwargs)
                except NotImplementedError:
                    self.counts[ATEN, f"{kernel.name} declined"] += 1
                else:
                    self.counts[kernel.name, ""] += 1
                    return result
                finally:
                    _thread.is_in_kernel = False
        if any(type(args[position]) in _NUMBERS for position in self._tensor_positions if position < len(args)):
            return with_numbers_as_tensors(lambda: self._stock.call_boxed(keys, *args, **kwargs))
        return self._stock.call_boxed(keys, *args, **kwargs)

    def _choose(self, kernels: dict[CallKey, Installed], args: Any, kwargs: dict[str, Any]) -> Installed | None:
        key = quick_key((args, tuple(kwargs.items())) if kwargs else args)
        try:
            return self._decisions[key]
        except KeyError:
            if len(self._decisions) >= MOST_DECISIONS:
                self._decisions.clear()
            kernel = self._decisions[key] = kernels.get(call_key(self._function, args, kwargs))
            return kernel
