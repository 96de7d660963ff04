"""Runs a step a few times to find its calls: of ATen's operators, and of each definition's pattern."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph
from torch.utils._pytree import tree_map

from opgauge.definitions.forms.recorded import seen_tensor
from opgauge.definitions.model_calls import ModelCall, SeenTensor
from opgauge.deploy.graph_operators import aten_calls
from opgauge.deploy.hosts import HostPatches, Shapes, eager_backend, has_plain_forward, shapes_of
from opgauge.deploy.inductor import Passes, forget_compiled_code
from opgauge.deploy.patterns.dataflow import faking, stand_in
from opgauge.deploy.patterns.reference import Call, Reference
from opgauge.deploy.patterns.rewriting import insert_call, traced_graphs
from opgauge.deploy.patterns.sites import Site, find_sites
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.case import Case
from opgauge.store.tuning import Host
from opgauge.tracing.recording import Recording
from opgauge.tuning.overlaps import CaseKey, Overlaps

log = logging.getLogger(__name__)

Step = Callable[[], object]


class ModuleCalls:
    """The shapes that each class of modules is called with, and the classes that no other module calls."""

    def __init__(self) -> None:
        self.shapes: dict[type[nn.Module], set[Shapes]] = defaultdict(set)
        self.outermost: set[type[nn.Module]] = set()
        self._depth = 0

    @contextmanager
    def noting(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._entered),
            hooks.register_module_forward_hook(self._left, with_kwargs=True, always_call=True),
        ):
            yield

    def host(self, kind: type[nn.Module]) -> Host:
        shapes = sorted(tuple(map(tuple, each)) for each in self.shapes[kind])
        return Host(module=kind.__module__, name=kind.__qualname__, shapes=tuple(shapes))

    def _entered(self, module: nn.Module, _: object) -> None:
        if not _is_wrapper(module):
            if not self._depth and has_plain_forward(type(module)):
                self.outermost.add(type(module))
            self._depth += 1

    def _left(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if not _is_wrapper(module):
            self._depth -= 1
            # After an exception, as when a checkpoint stops early, PyTorch leaves the keywords out.
            if len(rest) == 2:
                self.shapes[type(module)].add(shapes_of(args, rest[0]))


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel | torch._dynamo.OptimizedModule)


class CompiledCalls:
    """The ATen calls in the graphs that Inductor compiles. `installed` leaves those graphs as they are.

    It also notes the sites of these references. After a graph break, Inductor may hand the next graph a padded tensor,
    which `find_patterns` cannot know.
    """

    def __init__(self, device: str, references: Sequence[Reference] = ()) -> None:
        self._device, self._references, self._mode = device, references, FakeTensorMode()
        self._sites: dict[Reference, dict[str, Call]] = defaultdict(dict)
        self._calls: list[tuple[Any, ...]] = []
        self.graphs = 0
        passes = Passes(self._note_sites, self._note_calls, None)
        self.installed: Callable[[], AbstractContextManager[None]] = passes.installed

    def cases(self, model: str) -> list[Case]:
        with faking(self._mode), torch.no_grad(), torch._C._DisableAutocast(), Recording(model) as recording:
            for op, args, kwargs in self._calls:
                op(*args, **kwargs)
        return recording.cases

    def as_compiled(self, reference: Reference, call: ModelCall) -> ModelCall:
        """The call with the strides that the compiled graphs give it."""
        sites, seen = self._sites[reference], [each for each in call.leaves if isinstance(each, SeenTensor)]
        for text, own in () if call.args in sites else sites.items():
            if _without_strides(text) == _without_strides(call.args):
                strided = (structs.replace(a, strides=b.stride()) for a, b in zip(seen, own.tensors, strict=False))
                leaves = [next(strided) if isinstance(each, SeenTensor) else each for each in call.leaves]
                return structs.replace(call, args=text, leaves=leaves)
        return call

    def _note_sites(self, graph: Graph) -> None:
        self.graphs += 1
        for traced in traced_graphs(graph) if self._references else ():
            for site in (site for reference in self._references for site in find_sites(traced, reference)):
                self._sites[site.reference][site.text] = site.pattern.call

    def _note_calls(self, graph: Graph) -> None:
        calls = list(aten_calls(graph, self._device))
        with faking(self._mode):
            self._calls += [(node.target, *tree_map(stand_in, (args, kwargs))) for node, args, kwargs in calls]


def _without_strides(args: str) -> Arguments:
    return parse_arguments(args).map(
        lambda each: structs.replace(each, stride=None) if isinstance(each, TensorSpec) else each
    )


@dataclass
class Found:
    """A model's calls of one reference, by their arguments, and the classes of modules that they are in."""

    calls: dict[str, ModelCall] = field(default_factory=dict)
    hosts: dict[str, set[type[nn.Module]]] = field(default_factory=lambda: defaultdict(set))


def find_patterns(
    step: Step, references: Sequence[Reference], modules: ModuleCalls, overlaps: Overlaps
) -> dict[Reference, Found]:
    """Runs the step with its compiled code and its outermost modules captured as graphs, which are run eagerly."""
    survey = _PatternSurvey(references, modules, overlaps)
    patches = HostPatches({kind: modules.shapes[kind] for kind in modules.outermost}, survey.tap)
    forget_compiled_code()
    try:
        with patches.installed(), torch.compiler.set_stance(force_backend=eager_backend(survey.tap)):
            step()
    except torch._dynamo.exc.TorchDynamoException as error:
        log.warning("some of the model is not searched for patterns, since PyTorch cannot capture it: %.200s", error)
    forget_compiled_code()
    return {reference: found for reference, found in survey.found.items() if found.calls}


class _PatternSurvey:
    """Finds the references' patterns in graphs, and adds a node to each that sees the real tensors."""

    def __init__(self, references: Sequence[Reference], modules: ModuleCalls, overlaps: Overlaps) -> None:
        self._references, self._modules, self._overlaps = references, modules, overlaps
        self.found: dict[Reference, Found] = defaultdict(Found)

    def tap(self, graph: Graph) -> None:
        for traced in traced_graphs(graph):
            sites = [site for reference in self._references for site in find_sites(traced, reference)]
            by_node = defaultdict(list)
            for site in sites:
                for node in site.nodes:
                    by_node[node].append(site)
            for site in sites:
                self.found[site.reference].hosts[site.text] |= self._hosts_of(site)
                sharing = (other for node in site.nodes for other in by_node[node])
                larger = frozenset(_key_of(each) for each in sharing if each.reference.size > site.reference.size)
                insert_call(site, partial(self._see, site, larger), {})
            if traced.graph.owning_module is not None:
                traced.graph.owning_module.recompile()

    def _see(self, site: Site, larger: frozenset[CaseKey], *tensors: Tensor) -> None:
        self._overlaps.note(_key_of(site), larger)
        calls, call = self.found[site.reference].calls, site.pattern.call
        if (known := calls.get(site.text)) is None:
            real = iter(tensors)
            leaves = [
                seen_tensor(next(real), like) if isinstance(like, Tensor) else like if type(like) is float else None
                for like in call.leaves[: call.structure.num_leaves]
            ]
            known = ModelCall(args=site.text, like=call.position, leaves=leaves, count=0)
        calls[site.text] = structs.replace(known, count=known.count + 1)

    def _hosts_of(self, site: Site) -> set[type[nn.Module]]:
        """The innermost module that all of a site's nodes are in. Dynamo does not name the one that it started from."""
        stacks = [list(node.meta.get("nn_module_stack", {}).values()) for node in site.nodes]
        shared = [each[0][1] for each in zip(*stacks, strict=False) if all(other == each[0] for other in each)]
        usable = [each for each in shared if each in self._modules.shapes and has_plain_forward(each)]
        return set(usable[-1:]) or self._modules.outermost


def _key_of(site: Site) -> CaseKey:
    return site.reference.name, site.text
