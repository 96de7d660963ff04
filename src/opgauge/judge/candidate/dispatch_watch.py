"""The dispatcher watch sees each PyTorch operator that a kernel calls, on the thread that called the kernel."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from opgauge.judge.candidate.composites import composite_aliases, is_composite, reporting_calls
from opgauge.judge.candidate.errors import mark_as_pytorchs
from opgauge.judge.candidate.stock_work import StockMeter
from opgauge.judge.inputs.guards import Guarded
from opgauge.ops.aten.aliases import STOCK_OVERLOADS
from opgauge.ops.operator import Operator

_ALLOCATORS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
# Guarded memory is kept until the call ends, which a kernel with a long loop could not afford.
MOST_GUARDED = 32
# PyTorch's operators in these namespaces are Python functions that call ATen.
_WRAPPERS = ("prims", "rngprims", "inductor", "inductor_prims")
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_Key = torch._C.DispatchKey
_BELOW_MODES = torch._C._dispatch_keyset_full_after(_Key.Python).remove(_Key.BackendSelect)


class DispatchWatch(TorchDispatchMode):
    """A dispatch mode for one call of a kernel. It notes delegation to `operator`, and tallies stock work in `meter`.

    It also guards new memory and fills it with `poison`. Unpoisoned, `empty` may return fresh zero pages, or the block
    that held the baseline's answer.

    PyTorch turns a mode off while the mode handles an operator. So the watch turns itself on again inside whatever
    only passes work on: a composite, a custom operator, or a higher-order operator such as `torch.cond`.
    """

    supports_higher_order_operators = True

    def __init__(self, operator: Operator, device: torch.device, poison: int, meter: StockMeter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The operator under test or its alias, if the kernel called one.
        self.called: str | None = None
        self.guards: list[Guarded] = []
        self._names, self._backend = operator.dispatcher_names, device.type.upper()
        self._composites = composite_aliases(operator.name, self._names, self._backend)
        self._poison, self._meter = poison, meter
        self._thread = threading.current_thread()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first dispatch imports Dynamo, which costs each worker seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets a kernel that uses torch.compile be compiled, as it will be when it is timed."""
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        with reporting_calls(self._composites, self._backend, self._note_composite), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_tracing() or any(issubclass(each, FakeTensor) for each in types):
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            return self._run_higher_order(func, args, kwargs)
        name, overload = func._schema.name, func.name()
        # Looking inside an operator would pass over a tensor subclass, which `types` names if there is one.
        if not (types or _is_stock(overload)):
            with self:
                return _call_below_modes(func, args, kwargs)
        if is_composite(overload, self._backend) and not types:
            if overload in self._composites:
                self._note_composite(func)
            with self, _as_pytorchs():
                return _call_below_modes(func, args, kwargs)
        if name in _ALLOCATORS:
            return self._poisoned(_call_stock(func, args, kwargs), may_move=not kwargs.get("pin_memory"))
        if name == "aten::copy_" and _is_called_by_tritons_interpreter():
            return func(*args, **kwargs)
        if name in self._names:
            self.called = self.called or str(func)
        return self._meter.run(func, args, kwargs, partial(_call_stock, func, args, kwargs))

    def _note_composite(self, func: Any) -> None:
        if threading.current_thread() is self._thread and not _is_tracing():
            self.called = self.called or str(func)

    def _run_higher_order(self, func: HigherOrderOperator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most run functions of the kernel's, which are watched. The rest compute, as flex attention does."""
        operators = [each for each in args if isinstance(each, torch._ops.OpOverload)]
        if called := [str(each) for each in operators if each._schema.name in self._names]:
            self.called = self.called or called[0]
        if func.name().startswith("flex_attention") or any(_is_stock(each.name()) for each in operators):
            return self._meter.run(func, args, kwargs, partial(func, *args, **kwargs))

        def watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def wrap(value: Any) -> Any:
            return partial(watched, value) if callable(value) and not isinstance(value, OperatorBase | type) else value

        return func(*tree_map(wrap, args), **kwargs)

    def _poisoned(self, tensor: torch.Tensor, *, may_move: bool) -> torch.Tensor:
        if tensor.layout is torch.strided and not tensor.is_meta and tensor.numel():
            if len(self.guards) < MOST_GUARDED and may_move:
                self.guards.append(Guarded(tensor.untyped_storage().nbytes(), tensor.device))
                tensor.set_(self.guards[-1].storage, 0, tensor.shape, tensor.stride())
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            memory.fill_(self._poison)
        return tensor


def _is_tracing() -> bool:
    """Whether a compiler such as Helion's is tracing, so that nothing is computed and nothing has memory."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


@cache
def _is_stock(overload: str) -> bool:
    """An operator that the dispatcher does not know, such as `prim::device`, is built into PyTorch."""
    if overload in STOCK_OVERLOADS:
        return overload.partition("::")[0] not in _WRAPPERS
    return not torch._C._dispatch_has_kernel(overload)


def _is_called_by_tritons_interpreter() -> bool:
    """The interpreter copies each argument of a launch to the host and back, which is not the kernel's doing."""
    frame: Any = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "triton.runtime.interpreter"


def _call_below_modes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator's implementation. A plain call would come back to the watch."""
    keys = torch._C.DispatchKeySet(_Key.Undefined)
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, torch.Tensor):
            keys |= torch._C._dispatch_keys(each) & _BELOW_MODES
    if func.has_kernel_for_dispatch_key(_Key.BackendSelect):
        keys = keys.add(_Key.BackendSelect)
    return func.redispatch(keys, *args, **kwargs)


@contextmanager
def _as_pytorchs() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        mark_as_pytorchs(error)
        raise


def _call_stock(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        with _as_pytorchs():
            return func(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    # Guarded memory cannot grow, so an `out=` or resized tensor is given memory of its own.
    for tensor in [each for each in kwargs.values() if isinstance(each, torch.Tensor)] or args[:1]:
        tensor.set_(tensor.untyped_storage().clone(), 0, [0], [1])
    return func(*args, **kwargs)
