"""A deployment is a set of loaded kernels with the calls that each is to get, ready to be installed and removed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from unittest import mock

from torch import Tensor, nn
from torch.fx import Graph

from opgauge.deploy import graph_operators
from opgauge.deploy.dispatcher import Routers
from opgauge.deploy.eager_call import eager_function
from opgauge.deploy.fused import FusedCall
from opgauge.deploy.hosts import HostPatches, Shapes, classes_of
from opgauge.deploy.inductor import Passes
from opgauge.deploy.loading import Loader
from opgauge.deploy.opaque import OpaqueCall
from opgauge.deploy.patterns.reference import Reference
from opgauge.deploy.patterns.rewriting import rewrite
from opgauge.deploy.placement import Placement
from opgauge.deploy.router import Counts, Installed

# This rises when the passes change, so that no graph which older ones made is taken from a cache.
PASSES_VERSION = 3


class Deployment:
    """It serves eager code and torch.compile alike. Of two placements for one case, the later holds."""

    def __init__(self, placements: Sequence[Placement], loader: Loader) -> None:
        self._device = loader.device
        # By operator and kernel, what keeps it from some of its calls.
        self.limits: dict[tuple[str, str], str] = {}
        self._fused_counts: dict[str, Counts] = defaultdict(Counter)
        self._eager: dict[Reference, dict[str, Callable[..., Sequence[Tensor]]]] = defaultdict(dict)
        self._compiled: dict[Reference, dict[str, OpaqueCall]] = defaultdict(dict)
        self._hosts: dict[type[nn.Module], set[Shapes]] = defaultdict(set)
        aten: dict[str, dict[str, Installed]] = defaultdict(dict)
        for each in placements:
            if each.defined:
                self._prepare_fused(each, loader)
            else:
                aten[each.op] |= dict.fromkeys(each.cases, loader.aten_kernel(each.kernel, each.op))
        self._routers = Routers(aten, self._device)
        described = PASSES_VERSION, sorted((each.op, each.kernel.digest, sorted(each.cases)) for each in placements)
        identity = hashlib.sha256(repr(described).encode()).hexdigest()
        self._passes = Passes(partial(rewrite, replacements=self._compiled), self._replace_aten_calls, identity)
        self._patches = HostPatches(self._hosts, partial(rewrite, replacements=self._eager))

    @property
    def counts(self) -> Mapping[str, Counts]:
        return self._routers.counts | self._fused_counts

    @contextmanager
    def installed(self) -> Iterator[None]:
        for router in self._routers.by_op.values():
            graph_operators.graph_operator(router.function)
        for calls in self._compiled.values():
            for each in calls.values():
                each.register()
        with (
            self._routers.installed(),
            mock.patch.dict(graph_operators.routers, self._routers.by_op),
            self._passes.installed(),
            self._patches.installed(),
        ):
            yield

    def _replace_aten_calls(self, graph: Graph) -> None:
        graph_operators.replace_calls(graph, self._routers.by_op, self._device)

    def _prepare_fused(self, placement: Placement, loader: Loader) -> None:
        name = placement.op, placement.kernel.name
        for case in placement.defined:
            assert case.definition is not None
            reference, bind = loader.reference(case.definition), loader.fused_kernel(placement.kernel, case)
            fused = self._eager[reference][case.args] = FusedCall(bind, reference, case, self._fused_counts[case.op])
            try:
                opaque = self._compiled[reference][case.args] = OpaqueCall(fused, placement.kernel.digest)
            except NotImplementedError as error:
                self.limits[name] = f"under torch.compile, since {error}"
            else:
                self._eager[reference][case.args] = eager_function(opaque)
        for host in placement.hosts:
            if not (classes := classes_of(host)):
                self.limits[name] = f"in eager mode, since no class {host.name} was defined when it was enabled"
            for kind in classes:
                self._hosts[kind].update(host.shapes)
