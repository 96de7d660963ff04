"""Runs a reference in float64 throughout, which makes it the oracle."""

from typing import Any, Self

import torch
from torch.utils._pytree import tree_map

from opgauge.ops.dispatch import StockMode, described, family_of


class Widening(StockMode):
    """A dispatch mode in which every floating-point tensor is float64, whatever the code asks for.

    Without it, a `.float()` in a reference would quietly give a float32 oracle. A cast to an 8-bit float is a
    quantisation that the reference means, so it still rounds.
    """

    def __init__(self) -> None:
        super().__init__()
        # The mode is entered again inside each custom operator.
        self._defaults: list[torch.dtype] = []

    def __enter__(self) -> Self:
        self._defaults.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        return super().__enter__()  # type: ignore[no-any-return, no-untyped-call]

    def __exit__(self, *ending: Any) -> None:
        super().__exit__(*ending)  # type: ignore[no-untyped-call]
        torch.set_default_dtype(self._defaults.pop())

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten.view.dtype and (args[0].is_floating_point() or args[1].is_floating_point):
            return _reinterpreted(*args)
        wanted = kwargs.get("dtype")
        if family_of(func) == "_to_copy" and wanted and wanted.is_floating_point and wanted.itemsize == 1:
            return func(*args, **kwargs).double()
        wide_args, wide_kwargs = tree_map(_widened, (args, kwargs))
        (operator := described(func)).require_safe(wide_args, wide_kwargs)
        return operator.oracle(*wide_args, **wide_kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if (wide := _widened(value.dtype)) is value.dtype else value.to(wide)
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    return value


def _reinterpreted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_floating_point():
        raise NotImplementedError(f"it views a float's bits as {dtype}, which has no meaning in float64")
    return tensor.view(dtype).double()
