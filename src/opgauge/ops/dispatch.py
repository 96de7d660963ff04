"""Tools for dispatch modes that must see the stock operators inside a custom one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opgauge.ops.aten import aten_operator
from opgauge.ops.aten.aliases import STOCK_OVERLOADS
from opgauge.ops.operator import Operator
from opgauge.records.arguments import Arguments

# PyTorch's operators in these namespaces are Python functions that call ATen.
_WRAPPERS = ("prims", "rngprims", "inductor", "inductor_prims")
_Key = torch._C.DispatchKey
_BELOW_MODES = torch._C._dispatch_keyset_full_after(_Key.Python).remove(_Key.BackendSelect)


class StockMode(TorchDispatchMode):
    """A dispatch mode that handles ATen's operators, and looks inside any custom operator for more of them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first dispatch imports Dynamo, which costs each worker seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_stock(func.name()):
            with self:
                return call_below_modes(func, args, kwargs or {})
        return self.handle(func, args, kwargs or {}) if func.namespace == "aten" else func(*args, **kwargs or {})

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@cache
def is_stock(overload: str) -> bool:
    """An operator that the dispatcher does not know, such as `prim::device`, is built into PyTorch."""
    if overload in STOCK_OVERLOADS:
        return overload.partition("::")[0] not in _WRAPPERS
    return not torch._C._dispatch_has_kernel(overload)


def call_below_modes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator's implementation. A plain call would come back to the mode."""
    keys = torch._C.DispatchKeySet(_Key.Undefined)
    for each in tensors_in((args, kwargs)):
        keys |= torch._C._dispatch_keys(each) & _BELOW_MODES
    if func.has_kernel_for_dispatch_key(_Key.BackendSelect):
        keys = keys.add(_Key.BackendSelect)
    return func.redispatch(keys, *args, **kwargs)


@cache
def described(func: Any) -> Operator:
    """What opgauge knows of one of ATen's operators: its parameters, its rule and its cost."""
    return aten_operator(str(func), Arguments([], {}), "cuda")


def family_of(func: Any) -> str:
    """The operator's name without its overload or trailing underscore: `add` for `aten.add_.Tensor`."""
    return str(func._schema.name).removeprefix("aten::").removesuffix("_")


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order and with its defaults."""
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


@cache
def written_parameters(func: Any) -> tuple[str, ...]:
    """The parameters that the operator's schema says it writes to."""
    return tuple(each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, even a fake one, which has no address."""
    return int(tensor.untyped_storage()._cdata)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
