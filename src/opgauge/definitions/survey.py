"""Watches one run of a reference, to count its work, to notice scores, or to stop it if it gets out of hand."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from opgauge.ops.aten import attention
from opgauge.ops.dispatch import StockMode, described, family_of, tensors_in
from opgauge.records.errors import Unjudgeable

_GATHERS = ("index", "index_select", "embedding", "gather")
_SCATTERS = ("index_put", "index_copy", "index_add", "scatter", "scatter_add", "copy")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_cdist_forward")


class Counting(StockMode):
    """A dispatch mode that counts a reference's FLOPs, and the elements that it reads of each tensor's memory."""

    def __init__(self) -> None:
        super().__init__()
        self.matrix_flops = self.other_flops = 0
        # The narrowest dtype of a matrix product, and whether any is a convolution.
        self.matrix_dtype: torch.dtype | None = None
        self.has_convolution = False
        # By the address of the storage. An element counts each time that it is read.
        self.read: Counter[int] = Counter()

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        inputs, outputs, family = list(tensors_in((args, kwargs))), list(tensors_in(result)), family_of(func)
        for at, tensor in enumerate(inputs):
            is_overwritten = at == 0 and family in _SCATTERS and func._schema.is_mutable
            elements = outputs[0].numel() if at == 0 and family in _GATHERS else tensor.numel()
            self.read[tensor.untyped_storage().data_ptr()] += 0 if is_overwritten else elements
        operator = described(func)
        # A cost model is written for the calls that models make, and may not know this one.
        with suppress(Unjudgeable, AttributeError, IndexError, TypeError, AssertionError):
            cost = operator.cost(operator.bind(args, kwargs), tree_leaves(result))
            floats = [each for each in (*inputs, *outputs) if each.is_floating_point()]
            if cost.matrix_flops and floats:
                self.matrix_flops += cost.matrix_flops
                self.has_convolution |= cost.is_convolution
                dtypes = filter(None, (self.matrix_dtype, floats[0].dtype))
                self.matrix_dtype = min(dtypes, key=lambda each: each.itemsize)
            elif operator.rule.accuracy.name in ("ROUNDED", "SUM"):
                largest = max((each.numel() for each in floats), default=0)
                self.other_flops += round(largest * (1 if cost.flops_each is None else cost.flops_each))
        return result


class ScoreWatch(StockMode):
    """A dispatch mode that notices a softmax after a matrix product, as in attention and linear cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.has_scores = self._has_product = False

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        family = family_of(func)
        self.has_scores |= family in attention.FORWARD or (self._has_product and family.endswith("_softmax"))
        self._has_product |= family in _PRODUCTS
        return func(*args, **kwargs)


class Limiting(StockMode):
    """A dispatch mode that raises Unjudgeable once a run has too many operators, or is about to make a large tensor.

    The search lengthens one dimension at a time, and a reference may loop over it in Python, or square it.
    """

    def __init__(self, *, operators: int, elements: float) -> None:
        super().__init__()
        self._operators_left, self._most_elements = operators, elements

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._operators_left -= 1
        if self._operators_left < 0 or _foreseen_elements(func, args) > self._most_elements:
            raise Unjudgeable("the reference has too much work at these sizes")
        if family_of(func) in attention.FORWARD and args[1].shape[-2] != args[2].shape[-2]:
            raise Unjudgeable("its keys and values differ in length, which ATen does not check before it reads them")
        result = func(*args, **kwargs)
        if not func.is_view and any(each.numel() > self._most_elements for each in tensors_in(result)):
            raise Unjudgeable("the reference has too much work at these sizes")
        return result


def _foreseen_elements(func: Any, args: tuple[Any, ...]) -> int:
    """The size of the result, for the operators whose result can be far larger than their inputs."""
    family, tensors = family_of(func), [each for each in args if isinstance(each, Tensor)]
    if family in _PRODUCTS:
        return int(tensors[-2].shape[:-1].numel() * tensors[-1].shape[-2 if "cdist" in family else -1])
    if "attention" in family and len(tensors) > 1:
        return int(tensors[0].shape[:-1].numel() * tensors[1].shape[-2])
    if described(func).is_pointwise and tensors:
        return int(torch.broadcast_tensors(*tensors)[0].numel())
    sizes = next((each for each in args[:2] if isinstance(each, list)), [])
    return math.prod(sizes) if not func.is_view and all(type(each) is int for each in sizes) else 0
