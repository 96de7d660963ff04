"""Finds the sites of a reference in a graph: the sets of nodes that one call of it could replace."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opgauge.deploy.patterns.dataflow import Value, faking
from opgauge.deploy.patterns.graph import TracedGraph
from opgauge.deploy.patterns.pairing import Pairing, all_paired, is_exact, pairings
from opgauge.deploy.patterns.reference import Pattern, Reference

# A later output of a pattern is looked for within this many nodes of the first.
OUTPUTS_APART = 64
# How many choices of its arguments are tried for one pairing.
MOST_TRIES = 64
# Operators make these calls for themselves, as when autograd saves the input of one that works in place.
_INCIDENTAL = ("empty", "clone")


@dataclass(frozen=True)
class Operand:
    """One of a site's tensors: a node's result, after some moves that no node makes on their own.

    An example is the cast that autocast adds inside `linear`. Each move is a dtype or a shape.
    """

    node: Node
    moves: tuple[torch.dtype | tuple[int, ...], ...]


@dataclass(frozen=True)
class Site:
    """A place where a graph computes one call of a reference. `text` is the arguments of that call's case."""

    reference: Reference
    pattern: Pattern
    text: str
    operands: list[Operand]
    outputs: list[Node]
    # The nodes that the call makes unnecessary, in the graph's order. The call takes the place of the last.
    nodes: list[Node]
    # Those that use one output before the last is made, and so have to move behind the call.
    postponed: list[Node]


def find_sites(graph: TracedGraph, reference: Reference) -> Iterator[Site]:
    """Those that share no node."""
    taken: set[Node] = set()
    # A result that is cast comes first, so that the kernel gets the cast too.
    ends = sorted(graph.nodes, key=lambda each: not each.is_cast)
    for form in reference.forms:
        for value in ends:
            if graph.nodes[value] in taken or next(pairings(form.outputs[0], value, Pairing()), None) is None:
                continue
            with faking(graph.mode):
                found = (_site(graph, reference, form, *each) for each in _paired(graph, form.outputs, [value]))
                site = next((each for each in found if each), None)
            if site is not None and taken.isdisjoint(site.nodes):
                taken.update(site.nodes)
                yield site


def _paired(
    graph: TracedGraph, wanted: Sequence[Value], found: list[Value], pairing: Pairing | None = None
) -> Iterator[tuple[Pairing, list[Value]]]:
    """Each pairing of all the outputs, given the counterparts of the first few. The last of those is not paired yet."""
    for extended in pairings(wanted[len(found) - 1], found[-1], pairing or Pairing()):
        if len(found) == len(wanted):
            yield extended, found
            continue
        start = graph.position[graph.nodes[found[0]]]
        distances = {value: abs(graph.position[node] - start) for value, node in graph.nodes.items()}
        near = [value for value, distance in distances.items() if distance <= OUTPUTS_APART and value not in found]
        for value in sorted(near, key=distances.__getitem__):
            yield from _paired(graph, wanted, [*found, value], extended)


def _site(
    graph: TracedGraph, reference: Reference, form: Pattern, pairing: Pairing, outputs: list[Value]
) -> Site | None:
    uses = [pairing.uses_of(each) for each in form.inputs]
    if not all(uses):
        return None
    call = replace(form.call, leaves=[_number(pairing, each) for each in form.call.leaves])
    choices = [_choices(graph, own, given) for own, given in zip(uses, form.inputs, strict=True)]
    trains = any(each.tensor.requires_grad for each in outputs)
    for chosen in itertools.islice(itertools.product(*choices), MOST_TRIES):
        pattern = reference.pattern(call.with_tensors([each if trains else each.detach() for _, _, each in chosen]))
        if pattern is None or len(pattern.outputs) != len(outputs):
            continue
        inputs = {
            own: (use[0].root, moves) for own, use, (_, moves, _) in zip(pattern.inputs, uses, chosen, strict=True)
        }
        again = all_paired(pattern.outputs, outputs, Pairing())
        exact = next((each for each in again if is_exact(each, inputs, trains=trains)), None)
        if exact is not None and (text := reference.text(pattern.call)) is not None:
            operands, results = [operand for operand, _, _ in chosen], [graph.nodes[each] for each in outputs]
            nodes = _replaceable(graph, exact, operands, results)
            if not nodes or (postponed := _postponed(graph, nodes, operands)) is None:
                return None
            return Site(reference, pattern, text, operands, results, nodes, postponed)
    return None


def _number(pairing: Pairing, leaf: Any) -> Any:
    """For a float among the pattern's arguments, the number that the graph has in its place."""
    for own, other in pairing.steps.items() if type(leaf) is float else ():
        for wanted, found in zip(own.arguments.values(), other.arguments.values(), strict=False):
            if type(wanted) is float and wanted == leaf and type(found) in (int, float):
                return float(found)
    return float(f"{leaf:.9g}") if type(leaf) is float else leaf


def _choices(graph: TracedGraph, uses: list[Value], given: Value) -> list[tuple[Operand, list[Value], Tensor]]:
    """The tensors that an input may stand for, each with its moves from the root.

    The graph makes some moves before all uses of the input, and any of them may be the reference's own. The choices
    that have the rank of the definition's cases come first, and among them those that leave the casts to the kernel.
    """
    root = uses[0].root
    shared = [each[0] for each in zip(*(use.moves for use in uses), strict=False) if len(set(each)) == 1]
    casts, views = [each for each in shared if each.is_cast], [each for each in shared if not each.is_cast]
    found = []
    for cast_count, view_count in itertools.product(range(len(casts) + 1), range(len(views), -1, -1)):
        moves = [each for each in shared if each in casts[:cast_count] or each in views[:view_count]]
        if (operand := _operand(graph, root, moves)) is not None:
            with torch.enable_grad():
                tensor = moved(graph.values[operand.node].tensor, operand.moves)
            found.append((operand, moves, tensor))
    return sorted(found, key=lambda each: each[2].dim() != given.tensor.dim())


def _operand(graph: TracedGraph, root: Value, moves: list[Value]) -> Operand | None:
    """Starts from the last node that is on the way. It is None if the rest takes more than casts and reshaping."""
    chain = [root, *moves]
    made = [at for at, each in enumerate(chain) if each in graph.nodes and each.moves == moves[:at]]
    rest = chain[made[-1] + 1 :] if made else []
    if not made or not all(each.is_cast or (each.step and each.step.name in ("view", "_unsafe_view")) for each in rest):
        return None
    # The first size is left open, since it is the one that is usually dynamic.
    steps = tuple(each.tensor.dtype if each.is_cast else (-1, *each.tensor.shape[1:]) for each in rest)
    return Operand(graph.nodes[chain[made[-1]]], steps)


def moved(tensor: Tensor, moves: Sequence[torch.dtype | tuple[int, ...]]) -> Tensor:
    return reduce(
        lambda each, move: each.to(move) if isinstance(move, torch.dtype) else each.reshape(move), moves, tensor
    )


def _replaceable(graph: TracedGraph, pairing: Pairing, operands: list[Operand], outputs: list[Node]) -> list[Node]:
    """The nodes to remove. There are none if the rest of the graph would notice their removal."""
    steps, given = set(pairing.steps.values()), {each.node for each in operands}

    def is_covered(node: Node) -> bool:
        is_inner = node.op.startswith("call") and node not in given and node not in graph.opaque
        return is_inner and all(each in steps or each.is_move or each.name in _INCIDENTAL for each in graph.steps[node])

    inside, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in inside and is_covered(node):
            inside.add(node)
            waiting += node.all_input_nodes
    removed: set[Node] = set()
    for node in sorted(inside, key=graph.position.__getitem__, reverse=True):
        if node in outputs or removed.issuperset(node.users):
            removed.add(node)
    if not removed >= {*outputs, *(each.node for each in steps)}:
        return []
    nodes = sorted(removed, key=graph.position.__getitem__)
    return [] if _is_written_meanwhile(graph, nodes, given) else nodes


def _postponed(graph: TracedGraph, nodes: list[Node], operands: list[Operand]) -> list[Node] | None:
    """The other nodes that depend on these and come before the last. It is None if they cannot be moved."""
    found: list[Node] = []
    node, dependent = nodes[0], set(nodes)
    while node is not nodes[-1]:
        node = node.next
        if node not in dependent and not dependent.isdisjoint(node.all_input_nodes):
            found.append(node)
            dependent.add(node)
        if found and graph.has_effects(node):
            return None
    return found if dependent.isdisjoint(each.node for each in operands) else None


def _is_written_meanwhile(graph: TracedGraph, nodes: list[Node], given: set[Node]) -> bool:
    """The call reads its tensors later than the first nodes did, so nothing up to there may change them."""
    storages = {graph.values[each].storage for each in given}
    node = nodes[0]
    while True:
        written = [each for step in graph.steps[node] for each in step.written]
        if node in graph.opaque:
            written += [graph.values[each] for each in node.all_input_nodes if each in graph.values]
        if any(each.storage in storages for each in written):
            return True
        if node is nodes[-1]:
            return False
        node = node.next
