"""The dataflow of a graph that Dynamo has captured, with the way back from each value to its node."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from opgauge.deploy.patterns.dataflow import Dataflow, Step, Value, faking, stand_in
from opgauge.ops.dispatch import tensors_in
from opgauge.runtimes.backend_flags import BackendFlags

# These nodes return no tensor, but change what later ones do.
_SETTINGS = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_autocast_enabled", "set_autocast_dtype")
# Only functions from these modules are run. Any other might have an effect outside the graph.
_PLAIN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._special",
    "torch._C._linalg",
    "torch._ops.aten",
    "_operator",
)
_CHECKPOINT = "tag_activation_checkpoint"


class TracedGraph:
    """A graph that has been run once on fake tensors. `inner` has the bodies of its checkpointed regions."""

    def __init__(self, graph: Graph, mode: FakeTensorMode) -> None:
        self.graph, self.mode = graph, mode
        self.inner: list[TracedGraph] = []
        # Each node whose result is one tensor, and each value with the first node that gives it.
        self.values: dict[Node, Value] = {}
        self.nodes: dict[Value, Node] = {}
        self.steps: dict[Node, list[Step]] = defaultdict(list)
        # The calls whose steps are not known.
        self.opaque: set[Node] = set()
        self.position = {node: at for at, node in enumerate(graph.nodes)}
        self._flow = Dataflow()
        self._results: dict[Node, Any] = {}
        with BackendFlags().applied(), faking(mode):
            for node in graph.nodes:
                self._visit(node)
        for step in self._flow.steps:
            assert step.node is not None
            self.steps[step.node].append(step)

    def with_inner(self) -> Iterator["TracedGraph"]:
        yield self
        for each in self.inner:
            yield from each.with_inner()

    def has_effects(self, node: Node) -> bool:
        """Whether the node writes, draws random numbers, changes a setting, or may do any of those."""
        if node in self.opaque or getattr(node.target, "__name__", "") in _SETTINGS:
            return True
        return any(each.written or torch.Tag.nondeterministic_seeded in each.op.tags for each in self.steps[node])

    def _visit(self, node: Node) -> None:
        example, name = node.meta.get("example_value"), getattr(node.target, "__name__", "")
        tensors, is_call = list(tensors_in(example)), node.op.startswith("call")
        if name == _CHECKPOINT and isinstance(body := node.args[0], Node):
            self.inner.append(TracedGraph(getattr(self.graph.owning_module, str(body.target)).graph, self.mode))
        if name in _SETTINGS or node.target is operator.setitem or (is_call and tensors and _is_plain_call(node)):
            # A node that cannot be run is only kept out of every match.
            with suppress(Exception):
                self._note(node, self._run(node))
                return
        if is_call and (tensors or example is None):
            self.opaque.add(node)
        if example is not None and all(map(_is_plain_tensor, tensors)):
            with suppress(LookupError):
                self._note(node, tree_map(stand_in, example))

    def _run(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._results.__getitem__)
        function: Any = node.target
        if node.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        self._flow.node = node
        with self._flow:
            return function(*args, **kwargs)

    def _note(self, node: Node, result: Any) -> None:
        self._results[node] = result
        if isinstance(result, Tensor):
            self.values[node] = value = self._flow.value_of(result)
            self.nodes.setdefault(value, node)


def _is_plain_call(node: Node) -> bool:
    if node.op == "call_method":
        return True
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return not is_higher_order and getattr(node.target, "__module__", None) in _PLAIN_MODULES


def _is_plain_tensor(tensor: Tensor) -> bool:
    """No kernel was judged on a subclass such as DTensor, on a sparse tensor or inside `vmap`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) is FakeTensor and tensor.layout is torch.strided and not is_wrapped
