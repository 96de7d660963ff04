"""Watches PyTorch's dispatcher while a kernel runs."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.judge.inputs.guards import Guarded

_ALLOCATORS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
# Guarded memory is kept until the call ends, which a kernel with a long loop could not afford.
MOST_GUARDED = 32
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class DispatchWatch(TorchDispatchMode):
    """A dispatch mode that notes a call of any operator in `names`, and guards new memory and fills it with `poison`.

    Unpoisoned, `empty` may return fresh zero pages, or the block that held the baseline's answer.
    """

    def __init__(self, names: frozenset[str], poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: str | None = None
        self.guards: list[Guarded] = []
        self._names = names
        self._poison = poison

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first dispatch imports Dynamo, which costs each worker seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets a kernel that uses torch.compile be compiled, as it will be when it is timed."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func._schema.name, kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE) is not None or any(issubclass(each, FakeTensor) for each in types):
            # A compiler such as Helion's is tracing: nothing is computed, and nothing has memory.
            return func(*args, **kwargs)
        if name in self._names:
            self.called = str(func)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
            # Guarded memory cannot grow, so an `out=` or resized tensor is given memory of its own.
            for tensor in [each for each in kwargs.values() if isinstance(each, torch.Tensor)] or args[:1]:
                tensor.set_(tensor.untyped_storage().clone(), 0, [0], [1])
            result = func(*args, **kwargs)
        if name in _ALLOCATORS and result.layout is torch.strided and not result.is_meta and result.numel():
            if len(self.guards) < MOST_GUARDED and not kwargs.get("pin_memory"):
                self.guards.append(Guarded(result.untyped_storage().nbytes(), result.device))
                result.set_(self.guards[-1].storage, 0, result.shape, result.stride())
            memory = torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage())
            memory.fill_(self._poison)
        return result
