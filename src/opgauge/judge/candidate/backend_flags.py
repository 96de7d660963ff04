"""Keeps a kernel's changes to PyTorch's global settings from reaching its baseline and its oracle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_backends: Any = torch.backends
# Setting an older TF32 flag sets the newer ones too, so the older come first.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_attribute(_backends.cudnn, name) for name in ("allow_tf32", "enabled", "benchmark", "deterministic")),
    *(
        _attribute(owner, "fp32_precision")
        for owner in (_backends, _backends.cuda.matmul, _backends.cudnn.conv, _backends.mkldnn.matmul)
    ),
    *(
        _attribute(_backends.cuda.matmul, f"allow_{name}")
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    ),
    _attribute(_backends.mkldnn, "enabled"),
    (torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms),
    (torch.get_num_threads, torch.set_num_threads),
]


class BackendFlags:
    """The global settings that one kernel has changed, such as TF32 or the number of threads."""

    def __init__(self) -> None:
        self._changed: dict[int, Any] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Its own settings hold inside, and the stock ones again after."""
        stock = _read()
        for position, value in self._changed.items():
            _FLAGS[position][1](value)
        try:
            yield
        finally:
            now = _read()
            self._changed = {at: value for at, value in enumerate(now) if value is not None and value != stock[at]}
            if now != stock:
                for (_, write), value in zip(_FLAGS, stock, strict=True):
                    if value is not None:
                        write(value)


def _read() -> list[Any]:
    values: list[Any] = [None] * len(_FLAGS)
    for position, (read, _) in enumerate(_FLAGS):
        # PyTorch refuses to read an older TF32 flag once a newer one contradicts it.
        with suppress(RuntimeError):
            values[position] = read()
    return values
