"""The dispatcher watch sees each PyTorch operator that a kernel calls, on the thread that called the kernel."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from opgauge.judge.candidate.composites import composite_aliases, is_composite, reporting_calls
from opgauge.judge.candidate.errors import mark_as_pytorchs
from opgauge.judge.candidate.stock_work import StockMeter
from opgauge.judge.inputs.guards import Guarded
from opgauge.ops.dispatch import call_below_modes, is_stock
from opgauge.ops.operator import Operator

_ALLOCATORS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
# Guarded memory is kept until the call ends, which a kernel with a long loop could not afford.
MOST_GUARDED = 32
_FAKE = torch._C._TorchDispatchModeKey.FAKE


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
        self._is_reference = operator.chain.is_reference if operator.chain else None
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
        if self._is_reference is not None and self.called is None:
            self.called = name if name in self._names else self._reference_on_the_stack()
        # Looking inside an operator would pass over a tensor subclass, which `types` names if there is one.
        if not (types or is_stock(overload)):
            with self:
                return call_below_modes(func, args, kwargs)
        if is_composite(overload, self._backend) and not types:
            if overload in self._composites:
                self._note_composite(func)
            with self, _as_pytorchs():
                return call_below_modes(func, args, kwargs)
        if name in _ALLOCATORS:
            return self._poisoned(_call_stock(func, args, kwargs), may_move=not kwargs.get("pin_memory"))
        if name == "aten::copy_" and _is_called_by_tritons_interpreter():
            return func(*args, **kwargs)
        if name in self._names:
            self.called = self.called or str(func)
        return self._meter.run(func, args, kwargs, partial(_call_stock, func, args, kwargs))

    def _reference_on_the_stack(self) -> str | None:
        assert self._is_reference is not None
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return next((f"`{frame.f_code.co_qualname}`" for frame in frames if self._is_reference(frame)), None)

    def _note_composite(self, func: Any) -> None:
        if threading.current_thread() is self._thread and not _is_tracing():
            self.called = self.called or str(func)

    def _run_higher_order(self, func: HigherOrderOperator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most run functions of the kernel's, which are watched. The rest compute, as flex attention does."""
        operators = [each for each in args if isinstance(each, torch._ops.OpOverload)]
        if called := [str(each) for each in operators if each._schema.name in self._names]:
            self.called = self.called or called[0]
        if func.name().startswith("flex_attention") or any(is_stock(each.name()) for each in operators):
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


def _is_called_by_tritons_interpreter() -> bool:
    """The interpreter copies each argument of a launch to the host and back, which is not the kernel's doing."""
    frame: Any = sys._getframe(1).f_back
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "triton.runtime.interpreter"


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
