"""Notices when a kernel switches to another CUDA stream than its caller's."""

import ctypes
import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

# `torch.Stream` is a C type, whose methods can be replaced only in the dictionary behind its read-only view.
_PLACES = [
    (vars(torch._C), "_cuda_setStream"),
    (vars(torch._C), "_accelerator_setStream"),
    (gc.get_referents(vars(torch.Stream))[0], "__enter__"),
]
_forget_cached_methods = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
# Putting these in place takes as long as the rest of a sample, so they stay until `remove_wrappers`.
_wrappers: dict[str, Any] = {}
_listeners: list[Callable[[], None]] = []


@contextmanager
def on_each_side_stream(
    own: torch.cuda.Stream, action: Callable[[torch.cuda.Stream], object]
) -> Iterator[Collection[object]]:
    """Calls `action` on each stream other than `own`, the first time that PyTorch makes it the current one.

    Triton launches on PyTorch's current stream too. The block gets the set of those streams, which grows as it runs.
    """
    others: set[torch.cuda.Stream] = set()

    def notice() -> None:
        stream = torch.cuda.current_stream()
        if stream != own and stream not in others and not torch.cuda.is_current_stream_capturing():
            others.add(stream)
            action(stream)

    try:
        with after_each_stream_switch(notice):
            yield others
    finally:
        if others:
            torch.cuda.set_stream(own)


@contextmanager
def after_each_stream_switch(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` after `torch.cuda.set_stream`, `torch.accelerator.set_stream` and the start of `with stream:`."""
    for names, name in _PLACES:
        if names.get(name) is not _wrappers.get(name):
            names[name] = _wrappers[name] = _watched(names[name])
            _forget_cached_methods(torch.Stream)
    _listeners.append(notice)
    try:
        yield
    finally:
        _listeners.remove(notice)


def remove_wrappers() -> None:
    for names, name in _PLACES:
        if (wrapper := _wrappers.pop(name, None)) is not None:
            names[name] = wrapper.__wrapped__
            _forget_cached_methods(torch.Stream)


def _watched(switch: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(switch)
    def switch_and_notice(*args: Any, **kwargs: Any) -> Any:
        result = switch(*args, **kwargs)
        for notice in _listeners:
            notice()
        return result

    return switch_and_notice
