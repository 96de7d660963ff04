"""The peer `flag_gems`: the functions that an installed FlagGems would put in PyTorch's dispatcher."""

import importlib
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from opgauge.records.errors import Unjudgeable


def gems_function(op: str) -> Callable[..., Any]:
    """It is called directly, so the baseline stays ATen's, and so does any operator that it calls in turn."""
    if (function := _registered().get(op.removeprefix("aten.").removesuffix(".default"))) is None:
        raise Unjudgeable(f"FlagGems has no {op}")
    return function


@cache
def _registered() -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {}

    def note(name: str, function: Callable[..., Any], *_: object, **__: object) -> None:
        functions[name.removesuffix(".default")] = function

    importlib.import_module("flag_gems").enable(lib=SimpleNamespace(impl=note))
    return functions
