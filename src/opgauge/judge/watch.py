"""Watches PyTorch's dispatcher while a kernel runs."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATORS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)


class Watch(TorchDispatchMode):
    """Notes a call of any operator in `names`, and fills new memory with the byte `poison`.

    Unpoisoned, `empty` may return fresh zero pages, or the block that held the baseline's answer.
    """

    def __init__(self, names: frozenset[str], poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: str | None = None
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
        result = func(*args, **(kwargs or {}))
        name = func._schema.name
        if name in self._names:
            self.called = str(func)
        if name in _ALLOCATORS and result.layout is torch.strided and not result.is_meta:
            torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage()).fill_(self._poison)
        return result
