"""Hands ATen back the 2 of `x * 2` as it was.

The dispatcher holds it as a specially marked tensor, which has its own rules of promotion, and gives Python a plain
number. PyTorch turns numbers into such tensors only while one of its `prims` operators is running, so this is one.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

_thread = threading.local()
_library = torch.library.Library("prims", "FRAGMENT")
_library.define("_opgauge_carrier() -> ()")
_library.impl("_opgauge_carrier", lambda: _thread.work(), "CompositeExplicitAutograd")


def with_numbers_as_tensors(call: Callable[[], Any]) -> Any:
    results: list[Any] = []
    _thread.work = lambda: results.append(call())
    try:
        torch.ops.prims._opgauge_carrier.default()
    finally:
        _thread.work = None
    return results[0]
