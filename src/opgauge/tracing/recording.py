"""This module records the operator calls that reach PyTorch's dispatcher, in the forward and the backward pass."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.readers.profiles.schemas import BOOKKEEPING
from opgauge.cases.sources import source_of
from opgauge.cases.writing import write_case_file
from opgauge.ops.dispatch import call_below_modes
from opgauge.records.case import Case
from opgauge.tracing.eager import running_eagerly
from opgauge.tracing.keys import UnsupportedArgument, arguments_of, key_of

log = logging.getLogger(__name__)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_QUERIES = ("prim", "profiler")
# No case can hold these operators, which take functions or need other processes.
_LEFT_OUT = ("higher_order.", "c10d", "_c10d", "_dtensor.", "symm_mem.")
# The calls below these functions are no part of a workload. They build or load a model, or they are DTensor's
# rehearsal of a call on fake tensors of the global shapes.
_SET_UP = frozenset(
    {
        "__init__",
        "from_pretrained",
        "load_state_dict",
        "propagate_op_sharding_non_cached",
        "_propagate_tensor_meta_non_cached",
    }
)


class Recording(TorchDispatchMode):
    """A context manager that records the operator calls made inside it. `cases` and `save` work after it ends too."""

    supports_higher_order_operators = True

    def __init__(self, model: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._calls: Counter[tuple[str, Hashable, Hashable]] = Counter()
        self._source = ""
        self._eager: list[ExitStack] = []
        # The calls of each operator that a case cannot hold, such as those with a sparse tensor.
        self.left_out: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled during a recording, so its calls need no wrapper to hide them from Dynamo."""
        return False

    def __enter__(self) -> Self:
        self._eager.append(running_eagerly())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *ending: Any) -> None:
        super().__exit__(*ending)  # type: ignore[no-untyped-call]
        self._eager.pop().close()
        if self.left_out:
            counts = ", ".join(f"{op} ({count})" for op, count in self.left_out.most_common())
            log.warning("left out, since a case cannot hold their arguments: %s", counts)
        if custom := sorted({op for op, _, _ in self._calls if not op.startswith("aten.")}):
            log.warning(
                "recorded custom operators, and the ATen calls inside them: %s. To judge a kernel for one, "
                "write a definition with its shapes",
                ", ".join(custom),
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, composite_on = _described(func)
        if name is None:
            return func(*args, **kwargs)
        if types and any(map(_is_wrapper, types)):
            # A subclass such as DTensor now makes its calls on plain tensors, and those come back here.
            return NotImplemented
        if composite_on and _device_of(args) in composite_on:
            # Autograd splits a composite such as `linear` before it gets here, but inference mode has no autograd.
            # Its parts get the caller's dispatch keys back, since `matmul` asks if a view requires a gradient.
            with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
                return self._looking_inside(func._op_dk, _COMPOSITE, *args, **kwargs)
        if _is_setting_up():
            return func(*args, **kwargs)
        # The arguments are described before the call, which may change a shape.
        try:
            call = name, key_of(args), key_of(tuple(kwargs.items())) if kwargs else None
        except UnsupportedArgument:
            call = None
        if call is None or name.startswith(_LEFT_OUT):
            self.left_out[name] += 1
            return func(*args, **kwargs)
        if name.startswith("aten.") or _is_faked():
            result = func(*args, **kwargs)
        else:
            result = self._looking_inside(call_below_modes, func, args, kwargs)
        self._calls[call] += 1
        return result

    @property
    def cases(self) -> list[Case]:
        collector = CaseCollector()
        described = arguments_of([call[1:] for call in self._calls])
        for ((op, _, _), count), arguments in zip(self._calls.items(), described, strict=True):
            collector.add(Row(op, op, str(arguments), self._model, count), self._source)
        return collector.cases()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cases to a file, in the format that its suffix names."""
        write_case_file(self.cases, Path(path))
        self._source = source_of(Path(path))

    def _looking_inside(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function with this mode active again. PyTorch suspends a mode while it handles a call."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@cache
def _described(func: Any) -> tuple[str | None, tuple[str, ...]]:
    """An operator's name, or None if it does no work, and the devices on which it only calls other operators."""
    if isinstance(func, torch._ops.HigherOrderOperator):
        return f"higher_order.{func.name()}", ()
    if func.namespace in _QUERIES or func._schema.name in BOOKKEEPING:
        return None, ()
    if not torch._C._dispatch_has_kernel(func.name()):
        # The dispatcher does not know questions about a tensor, such as `sym_size`.
        return None, ()
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return str(func), tuple(each for each in ("cpu", "cuda") if has_kernel(_COMPOSITE) and not has_kernel(each.upper()))


def _device_of(args: Any) -> str | None:
    """It is None for kinds of tensor that may have a kernel of their own for a composite."""
    device = "cpu"
    for each in args:
        if isinstance(each, torch.Tensor):
            if each.is_nested or each.is_quantized or each.layout is not torch.strided:
                return None
            device = "cuda" if each.is_cuda else device
    return device


@cache
def _is_wrapper(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and not issubclass(kind, FakeTensor)


def _is_faked() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _is_setting_up() -> bool:
    # A GPU's backward pass runs on a thread that has no Python frame below the mode's own.
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (name := frame.f_code.co_name) in _SET_UP and (
            name != "__init__" or isinstance(frame.f_locals.get("self"), torch.nn.Module)
        ):
            return True
        frame = frame.f_back
    return False
