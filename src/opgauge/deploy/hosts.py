"""Rewrites the `forward` of the modules that hold a pattern, for a model that is not compiled.

Dynamo captures the method's graph, and guards it against any change in Python. No code is generated: the graph's
other operators run eagerly, exactly as they did before.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from opgauge.kernels.mentions import is_installed
from opgauge.store.tuning import Host

Shapes = tuple[tuple[int, ...], ...]
# Each layer of a model may need a graph of its own, if it uses its index.
LIMITS = {"recompile_limit": 256, "accumulated_recompile_limit": 2048}
# Eager code runs a hook that is added at any time, and Dynamo normally does not look for new ones.
_SETTINGS = LIMITS | {"skip_nnmodule_hook_guards": False}
# When Dynamo captures these functions, they give attention an explicit mask, which costs more than any kernel saves.
_MASKS = "transformers.masking_utils"


class HostPatches:
    """Patches for some classes, each with the shapes of the calls to rewrite. Its other calls are left alone."""

    def __init__(self, hosts: Mapping[type[nn.Module], Collection[Shapes]], rewrite: Callable[[Graph], None]) -> None:
        backend = eager_backend(rewrite)
        self._patches = {kind: _patch(kind, shapes, backend) for kind, shapes in hosts.items()}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, forward in self._patches.items():
                stack.enter_context(mock.patch.object(kind, "forward", forward))
            yield


def eager_backend(rewrite: Callable[[Graph], None]) -> Callable[..., Any]:
    """A back end for Dynamo that rewrites a graph, and runs it as it then is."""

    def backend(module: GraphModule, *_: object, **__: object) -> Any:
        rewrite(module.graph)
        module.recompile()
        return module.forward

    return backend


def shapes_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Shapes:
    return tuple([each.shape for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_nested])


def _patch(kind: type[nn.Module], shapes: Collection[Shapes], backend: Any) -> Callable[..., Any]:
    original, names = kind.forward, getattr(sys.modules.get(kind.__module__), "__dict__", {})
    rewritten = torch.compile(original, backend=backend)
    masks = {name: each for name, each in names.items() if inspect.isfunction(each) and each.__module__ == _MASKS}
    uncaptured = {name: torch.compiler.disable(each) for name, each in masks.items()}

    # Unlike `config.patch`, this is cheap enough for every call.
    apply_settings = torch._dynamo.config._make_closure_patcher(**_SETTINGS)

    @wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler gets the original, and finds the pattern in that.
        if torch.compiler.is_compiling() or shapes_of(args, kwargs) not in shapes:
            return original(self, *args, **kwargs)
        replaced = {name: each for name, each in masks.items() if names.get(name) is each}
        names.update({name: uncaptured[name] for name in replaced})
        restore_settings = apply_settings()
        try:
            return rewritten(self, *args, **kwargs)
        finally:
            restore_settings()
            names.update(replaced)

    return forward


def classes_of(host: Host) -> list[type[nn.Module]]:
    """The classes that have the host's name. A script's module may have another name than when it was tuned."""
    if is_installed(host.module.partition(".")[0]):
        with suppress(ImportError):
            importlib.import_module(host.module)
    found, waiting = set(), [nn.Module]
    while waiting:
        if (kind := waiting.pop()) not in found:
            found.add(kind)
            waiting += type.__subclasses__(kind)
    named = [each for each in found if each.__qualname__ == host.name and has_plain_forward(each)]
    return [each for each in named if each.__module__ == host.module] or named


def has_plain_forward(kind: type[nn.Module]) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, "forward"))
