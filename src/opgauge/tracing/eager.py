"""This module makes compiled code run eagerly, so that a recording sees the operators that a compiler would fuse."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch


def running_eagerly() -> ExitStack:
    """Turns `torch.compile` off until the stack is closed.

    Control flow becomes Python's. PyTorch's own relies on Dynamo to find the tensors that a branch closes over, and
    would lose their gradients without it.
    """
    stack = ExitStack()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    for name, plain in (("cond", _cond), ("while_loop", _while_loop)):
        stack.enter_context(mock.patch.object(type(getattr(torch.ops.higher_order, name)), "__call__", plain))
    return stack


def _cond(
    _: object, pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    return (if_true if pred else if_false)(*operands)


def _while_loop(
    _: object, goes_on: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any], others: Sequence[Any]
) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return carried
