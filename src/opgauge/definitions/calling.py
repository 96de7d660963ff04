"""Calls a reference or a kernel for a definition in the way that its author would, forward or backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from opgauge.definitions.modules import Instance
from opgauge.definitions.template import Template
from opgauge.runtimes.runtime import Staged, Work

# The parameter of a backward pass that holds the gradients of the outputs. No function's parameter has this name.
UPSTREAM_GRADIENT = "output gradient"


@dataclass(frozen=True)
class Implementation:
    """A reference or a kernel, with its own parameters if the reference is a module."""

    function: Callable[..., Any]
    instance: Instance | None = None
    # How many of those it takes as arguments, after the case's own.
    passed_weights: int = 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one operator of a definition asks of every implementation."""

    template: Template
    varies_parameters: bool = False
    # For a backward pass, the positions of the outputs that get a gradient.
    differentiated: tuple[int, ...] | None = None
    # For a forward pass, the positions among a module's weights of the buffers that are judged after its outputs.
    buffers: tuple[int, ...] = ()


class Caller(Staged):
    """An implementation as a function of the judge's arguments. Only the pass that is being judged is timed.

    A backward pass returns the gradient of each argument that requires one, and then of each trainable parameter.
    """

    def __init__(self, implementation: Implementation, plan: Plan) -> None:
        self._implementation, self._plan = implementation, plan

    def stage(self, positional: list[Any], keyword: Mapping[str, Any]) -> Work:
        forward, edges = self.staged_forward(positional, keyword)
        if (differentiated := self._plan.differentiated) is None:
            return lambda: [each.detach() if _has_history(each) else each for each in forward()]
        outputs, instance = forward(), self._implementation.instance
        upstream = dict(zip(differentiated, tree_leaves(keyword[UPSTREAM_GRADIENT]), strict=True))
        pairs = [(each, upstream[at]) for at, each in enumerate(outputs) if at in upstream and _has_history(each)]
        parameters = instance.trainable() if instance else []
        inputs = [*edges, *(each for own, _ in parameters for each in own)]

        def backward() -> list[Tensor | None]:
            found = iter(_gradients(pairs, inputs))
            gradients = [next(found) for _ in edges]
            for own, mapped_back in parameters:
                parts = [each for each in [next(found) for _ in own] if each is not None]
                gradients.append(mapped_back(parts[0]) if parts else None)
            return gradients

        return backward

    def staged_forward(
        self, positional: list[Any], keyword: Mapping[str, Any]
    ) -> tuple[Callable[[], list[Any]], list[Any]]:
        """The forward pass, and the places in autograd's graph where the arguments' gradients arrive."""
        implementation, template = self._implementation, self._plan.template
        edges: dict[str, Any] = {}

        def attached(label: str, tensor: Tensor) -> Tensor:
            if label in template.gradients:
                edges[label] = get_gradient_edge(tensor := as_activation(tensor))
            return tensor

        # None of this is the kernel's work, or the reference's.
        with _disable_current_modes():
            own = {name: value for name, value in keyword.items() if name != UPSTREAM_GRADIENT}
            args, kwargs = template.filled(positional, own, attached)
            if (instance := implementation.instance) is not None:
                instance.prepare(is_varied=self._plan.varies_parameters)
                args += instance.current()[: implementation.passed_weights]
            readers = [instance.reader(at) for at in self._plan.buffers] if instance else []
        function, has_gradients = implementation.function, bool(template.gradients)

        def forward() -> list[Any]:
            with torch.set_grad_enabled(has_gradients):
                return [*flat_outputs(function(*args, **kwargs)), *(read() for read in readers)]

        return forward, [edges[label] for label in template.gradients]


class _Activation(torch.autograd.Function):
    """Gives a tensor a history. Autograd lets no function write to a leaf, and a reference may write to its inputs."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def as_activation(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = torch.empty(0, device=tensor.device, requires_grad=True)
        return _Activation.apply(tensor.detach(), leaf)  # type: ignore[no-any-return, no-untyped-call]


def _has_history(output: object) -> bool:
    return isinstance(output, Tensor) and output.requires_grad


def flat_outputs(returned: Any) -> list[Any]:
    if isinstance(returned, Tensor):
        return [returned]
    if type(returned) is tuple and set(map(type, returned)) == {Tensor}:
        return list(returned)
    if type(returned) is dict:
        returned = [returned[key] for key in sorted(returned, key=str)]
    return tree_leaves(returned)


def _gradients(pairs: list[tuple[Tensor, Tensor]], inputs: list[Any]) -> tuple[Tensor | None, ...]:
    if not pairs:
        return (None,) * len(inputs)
    outputs, upstream = zip(*pairs, strict=True)
    try:
        # On the calling thread, the backward pass is watched and timed as any other call is.
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
    except NotImplementedError as error:
        # A kernel that has taken a call in the forward pass cannot decline it here.
        raise RuntimeError(f"its backward pass is missing: {error}").with_traceback(error.__traceback__) from None
