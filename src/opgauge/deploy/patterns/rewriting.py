"""Replaces the sites in a graph with calls of kernels."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from opgauge.deploy.patterns.dataflow import stand_in
from opgauge.deploy.patterns.graph import TracedGraph
from opgauge.deploy.patterns.reference import Reference
from opgauge.deploy.patterns.sites import Site, find_sites, moved
from opgauge.records.argument_text import parse_arguments

# For each reference, the function of a case's tensors that replaces it, by that case's arguments.
Replacements = Mapping[Reference, Mapping[str, Callable[..., Sequence[Tensor]]]]


def traced_graphs(graph: Graph) -> Iterator[TracedGraph]:
    """The graph itself, and its checkpointed regions."""
    return TracedGraph(graph, FakeTensorMode(allow_non_fake_inputs=True)).with_inner()


def rewrite(graph: Graph, replacements: Replacements) -> None:
    """Where two sites overlap, the one with more operators is replaced."""
    references = sorted(replacements, key=lambda each: -each.size)
    for traced in traced_graphs(graph) if references else ():
        chosen: list[Site] = []
        taken: set[Node] = set()
        for site in (site for reference in references for site in find_sites(traced, reference)):
            own = {*site.nodes, *site.postponed}
            if taken.isdisjoint(own) and _is_judged(site, list(replacements[site.reference])):
                chosen.append(site)
                taken |= own
        successors: dict[Node, Node] = {}
        for site in chosen:
            call = insert_call(site, replacements[site.reference][site.text], successors)
            following = call.next
            with traced.graph.inserting_before(following):
                for at, output in enumerate(site.outputs):
                    successors[output] = result = traced.graph.call_function(operator.getitem, (call, at))
                    result.meta = dict(output.meta)
                    output.replace_all_uses_with(result)
            for node in site.postponed:
                following.prepend(node)
            for node in reversed(site.nodes):
                traced.graph.erase_node(node)
        if chosen and traced.graph.owning_module is not None:
            traced.graph.owning_module.recompile()


def insert_call(site: Site, function: Callable[..., Any], successors: Mapping[Node, Node]) -> Node:
    """Adds a call with the site's tensors after its last node. `successors` has the nodes that replaced others."""
    moves = [each.moves for each in site.operands]
    has_moves = any(moves)

    def with_moves(*tensors: Tensor) -> Any:
        return function(*map(moved, tensors, moves) if has_moves else tensors)

    with_moves.__name__ = with_moves.__qualname__ = f"opgauge_{site.reference.name}"
    last = site.nodes[-1]
    with last.graph.inserting_after(last):
        node = last.graph.call_function(with_moves, tuple(successors.get(o.node, o.node) for o in site.operands))
    node.meta = last.meta | {"example_value": [each.meta["example_value"] for each in site.outputs]}
    return node


def _is_judged(site: Site, cases: Sequence[str]) -> bool:
    """Whether the site is one of these cases. With dynamic sizes, the graph is from now on used only while that holds.

    A guard of equality would fix a size for the whole graph, which `mark_dynamic` forbids. The compiler cannot solve
    a sum of squares, and so keeps it as a guard and nothing more.
    """
    tensors = [each.node.meta["example_value"] for each in site.operands]
    numbers = [each.meta.get("example_value") for node in site.nodes for each in node.all_input_nodes]
    numbers += [size for each in tensors for size in (*each.shape, *each.stride())]
    symbols = [each for each in numbers if isinstance(each, torch.SymInt | torch.SymFloat)]
    if has_free_unbacked_symbols(symbols):
        return False
    if site.text in cases:
        sizes = {each.node.expr: each for each in symbols if isinstance(each, torch.SymInt)}.values()
        floats = [each for each in symbols if isinstance(each, torch.SymFloat)]
        return _are_equal(list(sizes), list(map(stand_in, sizes))) and all(each == stand_in(each) for each in floats)
    for case in cases if symbols else ():
        # Only the guard matters here: a call that may be a case gets a graph of its own.
        _are_equal([each.numel() for each in tensors], [each.numel for each in parse_arguments(case).tensors()])
    return False


def _are_equal(sizes: Sequence[Any], wanted: Sequence[int]) -> bool:
    return bool(sum((own - other) * (own - other) for own, other in zip(sizes, wanted, strict=False)) < 1)
