"""Stands in for one operator in the dispatcher, and sends each call to a kernel or to ATen."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame

from opgauge.deploy.call_key import CallKey, call_key, quick_key
from opgauge.deploy.numbers import with_numbers_as_tensors

# Past this many different calls of one operator, what was decided for them is forgotten.
MOST_DECISIONS = 4096
ATEN = "aten"
NOT_WON = ATEN, "no kernel won this case"
_NUMBERS = frozenset({bool, int, float, complex})

# An operator's calls, by destination and reason.
Counts = Counter[tuple[str, str]]


class Installed(NamedTuple):
    """A loaded kernel that calls can be sent to.

    A library kernel has `replayed`, its own copy of that decorator, since what it does follows from its layouts alone.
    """

    name: str
    function: Callable[..., Any]
    replayed: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None


class _Thread(threading.local):
    is_in_kernel = False


thread = _Thread()


def call_kernel(kernel: Installed, counts: Counts, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Gives NotImplemented if it declines. It was judged with ATen behind whatever it calls, and gets that here."""
    before, thread.is_in_kernel = thread.is_in_kernel, True
    destination = kernel.name, ""
    try:
        return kernel.function(*args, **kwargs)
    except NotImplementedError:
        destination = ATEN, f"{kernel.name} declined"
        return NotImplemented
    finally:
        thread.is_in_kernel = before
        counts[destination] += 1


class Router:
    """One operator's entry in the dispatcher. `kernels` is the kernel for every call, or for each call that has one."""

    def __init__(self, function: Any, key: str, kernels: Installed | dict[CallKey, Installed]) -> None:
        self.counts: Counts = Counter()
        self.function, self.kernels = function, kernels
        self._stock: Any = torch.library.get_kernel(function, key)
        self._tensor_positions = [
            at for at, each in enumerate(function._schema.arguments) if "Tensor" in str(each.type)
        ]
        self._decisions: dict[Any, Installed | None] = {}

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not thread.is_in_kernel:
            if (kernel := self.kernel_for(args, kwargs)) is None:
                self.counts[NOT_WON] += 1
            elif (result := call_kernel(kernel, self.counts, args, kwargs)) is not NotImplemented:
                return result
        if any(type(args[position]) in _NUMBERS for position in self._tensor_positions if position < len(args)):
            return with_numbers_as_tensors(lambda: self._stock.call_boxed(keys, *args, **kwargs))
        return self._stock.call_boxed(keys, *args, **kwargs)

    def kernel_for(self, args: Any, kwargs: dict[str, Any], key: Any = None) -> Installed | None:
        """`key` is the call's quick key, if the caller has it."""
        if isinstance(self.kernels, Installed):
            return self.kernels
        key = key or quick_key(args, kwargs)
        try:
            return self._decisions[key]
        except KeyError:
            if len(self._decisions) >= MOST_DECISIONS:
                self._decisions.clear()
            kernel = self._decisions[key] = self.kernels.get(call_key(self.function, args, kwargs))
            return kernel


# Between two compiled graphs, Dynamo would try to compile the router and every function that a kernel calls.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(Router.__call__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
