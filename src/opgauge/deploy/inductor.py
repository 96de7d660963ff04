"""Adds two passes to torch.compile: one on Dynamo's graph, and one on the ATen graphs that Inductor will lower."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

Pass = Callable[[Graph], None]

_numbers = itertools.count(1)
# The number of the passes that are installed. A graph that they compiled is run only while they are.
current = 0


class Passes:
    """`identity` tells these passes from others in PyTorch's caches on disk. Without one, nothing is cached."""

    def __init__(self, before_autograd: Pass, after_autograd: Pass, identity: str | None) -> None:
        self._before, self._after, self._identity = before_autograd, after_autograd, identity
        self._number = next(_numbers)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The user's own passes still run, ahead of these."""
        global current
        settings: dict[str, Any] = {
            "pre_grad_custom_pass": _Pass(config.pre_grad_custom_pass, self._guarded, self._identity),
            "post_grad_custom_post_pass": _Pass(config.post_grad_custom_post_pass, self._after, self._identity),
        }
        if hasattr(config, "pre_grad_pass_timing"):
            # The pass adds guards, so a cache must not spare it.
            settings["pre_grad_pass_timing"] = "early"
        before = {name: getattr(config, name) for name in settings}
        current = self._number
        for name, value in settings.items():
            setattr(config, name, value)
        try:
            yield
        finally:
            current = 0
            for name, value in before.items():
                if getattr(config, name) is settings[name]:
                    setattr(config, name, value)

    def _guarded(self, graph: Graph) -> None:
        if (translator := getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)) is not None:
            assert isinstance(translator, InstructionTranslator)
            install_guard(
                AttrSource(translator.import_source(__name__), "current").make_guard(GuardBuilder.EQUALS_MATCH)
            )
        self._before(graph)


class _Pass(CustomGraphPass):
    def __init__(self, earlier: Any, own: Pass, identity: str | None) -> None:
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []
        self._own, self._identity = own, identity

    def __call__(self, graph: Graph) -> None:
        for each in (*self._earlier, self._own):
            each(graph)

    def __deepcopy__(self, _: object) -> "_Pass":
        """Inductor copies its settings, and a pass holds loaded kernels."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Some versions make a cache's key by pickling the settings."""
        return str, (self.uuid(),)

    def uuid(self) -> str | None:
        identities = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        return repr([*identities, self._identity]) if all(identities) and self._identity else None


def forget_compiled_code() -> None:
    """What was compiled without any passes has no guard against them, so it has to be compiled again."""
    torch._dynamo.reset_code_caches()
