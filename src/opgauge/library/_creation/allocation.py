"""These helpers allocate the output of a `new_*` operator."""

from collections.abc import Sequence
from typing import Any

import torch


def options_like(tensor: torch.Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the call's tensor options, with this tensor's dtype and device for any that the call leaves open."""
    if given.get("layout") not in (None, torch.strided):
        raise NotImplementedError(f"layout {given['layout']} is not dense")
    return {
        "dtype": given.get("dtype") or tensor.dtype,
        "device": tensor.device if given.get("device") is None else given["device"],
        "pin_memory": bool(given.get("pin_memory")),
    }


def allocate(like: torch.Tensor, size: Sequence[int], given: dict[str, Any]) -> torch.Tensor:
    return torch.empty(size, **options_like(like, given))
