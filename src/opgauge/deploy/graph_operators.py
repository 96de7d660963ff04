"""Replaces the ATen calls in a compiler's graph that have a kernel, so that it leaves them and their layouts alone."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from opgauge.deploy.call_key import call_key, quick_key
from opgauge.deploy.fused import with_strides
from opgauge.deploy.patterns.dataflow import faking, stand_in
from opgauge.deploy.router import MOST_DECISIONS, Installed, Router, call_kernel, thread
from opgauge.ops.dispatch import tensors_in

_library = torch.library.Library("opgauge", "FRAGMENT")
# The routers that are installed, by operator. Without one, a graph's call goes to ATen.
routers: dict[str, Router] = {}


def aten_calls(graph: Graph, device: str) -> Iterator[tuple[Node, Any, dict[str, Any]]]:
    """The nodes that a kernel could take over, each with its arguments as fake tensors."""
    for node in graph.nodes:
        op = node.target
        if node.op != "call_function" or not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
            continue
        if op.is_view or op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
            continue
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        declared = zip(op._schema.arguments, args, strict=False)
        # Only ATen's own operators take a number for a tensor.
        if any(
            "Tensor" in str(each.type) and isinstance(value, int | float | torch.SymInt) for each, value in declared
        ):
            continue
        tensors = list(tensors_in((args, kwargs, node.meta.get("val"))))
        symbols = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.SymInt)]
        if (
            tensors
            and all(each.device.type == device for each in tensors)
            and not has_free_unbacked_symbols([*tensors, *symbols])
        ):
            yield node, args, kwargs


def replace_calls(graph: Graph, by_op: Mapping[str, Router], device: str) -> None:
    """A call with dynamic sizes is replaced if it could be one of a router's cases, and is then routed as it runs."""
    for node, args, kwargs in aten_calls(graph, device):
        if (router := by_op.get(str(node.target))) is not None and not isinstance(router.kernels, Installed):
            key = _with_any_size(call_key(node.target, args, kwargs))
            if any(key == each for each in router.kernels):
                node.target = graph_operator(node.target)
                # Inductor gives the inputs these strides, which are the case's.
                node.meta["eager_input_vals"] = args, kwargs


def _with_any_size(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_with_any_size, key))
    return mock.ANY if isinstance(key, torch.SymInt) else key


@cache
def graph_operator(op: Any) -> Any:
    """A custom operator with the same arguments and results. It stays defined, since cached graphs name it."""
    if op.is_view or op._schema.is_mutable:
        return None
    name = str(op).replace(".", "_")
    _library.define(f"{name}({str(op._schema).partition('(')[2]}", tags=torch.Tag.needs_exact_strides)
    _library.impl(name, partial(_routed, op, str(op), {}), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgauge::{name}", lambda *args, **kwargs: op(*args, **kwargs), lib=_library)
    return getattr(torch.ops.opgauge, name).default


def _routed(op: Any, name: str, strides: dict[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    router, key = routers.get(name), quick_key(args, kwargs)
    if router is None or (kernel := router.kernel_for(args, kwargs, key)) is None:
        result = op(*args, **kwargs)
    elif (result := call_kernel(kernel, router.counts, args, kwargs)) is NotImplemented:
        thread.is_in_kernel = True
        try:
            result = op(*args, **kwargs)
        finally:
            thread.is_in_kernel = False
    # The compiled code after it has the fake results' strides built in.
    if key not in strides:
        if len(strides) >= MOST_DECISIONS:
            strides.clear()
        with torch.no_grad(), faking(FakeTensorMode()):
            fake_args, fake_kwargs = tree_map(stand_in, (args, kwargs))
            strides[key] = [
                each.stride() if isinstance(each, Tensor) else None
                for each in tree_leaves(op(*fake_args, **fake_kwargs))
            ]
    if isinstance(result, Tensor):
        return with_strides(result, strides[key][0])
    pairs = zip(result, strides[key], strict=True)
    return type(result)(each if each is None or own is None else with_strides(each, own) for each, own in pairs)
