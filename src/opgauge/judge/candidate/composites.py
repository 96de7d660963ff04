"""A composite is an operator that PyTorch defines by calling others, as `matmul` calls `mm`.

Outside inference mode, PyTorch takes a composite apart before a dispatch mode can see it. This module makes those
calls visible, for a job whose operator is itself a composite.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from opgauge.ops.aten.aliases import STOCK_OVERLOADS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# This alias of the fused attention operators is made of matrix products, so none of its parts gives it away.
_UNFUSED_ATTENTION = "aten::_scaled_dot_product_attention_math"

_STOCK_BY_NAME = defaultdict(list)
for _overload in STOCK_OVERLOADS:
    _STOCK_BY_NAME[_overload.partition(".")[0]].append(_overload)


@cache
def is_composite(overload: str, backend: str) -> bool:
    """Whether an overload such as "aten::max.other" is a composite on a backend such as "CPU"."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload)
    own_kernels = (backend, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return overload in STOCK_OVERLOADS and has_kernel(_COMPOSITE) and not any(map(has_kernel, own_kernels))


@cache
def composite_aliases(op: str, names: frozenset[str], backend: str) -> frozenset[str]:
    """The composites among `names` whose call is delegation for the operator `op`, such as "aten.matmul.default".

    If that operator is no composite, its composite aliases end in a call of it, and that call is what counts.
    """
    if not is_composite(op.replace(".", "::", 1).removesuffix(".default"), backend):
        names &= {_UNFUSED_ATTENTION}
    return frozenset(each for name in names for each in _STOCK_BY_NAME.get(name, ()) if is_composite(each, backend))


@contextmanager
def reporting_calls(overloads: frozenset[str], backend: str, report: Callable[..., None]) -> Iterator[None]:
    """Meanwhile, each call of one of these composites first calls `report` with the operator."""
    if not overloads:
        yield
        return

    def reported(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        report(function)
        return function._op_dk(_COMPOSITE, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for overload in overloads:
            name, _, variant = overload.removeprefix("aten::").partition(".")
            function = getattr(getattr(torch.ops.aten, name), variant or "default")
            library.impl(function, partial(reported, function), f"Autograd{backend}")
        yield
