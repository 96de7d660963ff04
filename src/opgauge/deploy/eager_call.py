"""Runs a library kernel in an eager model as one node of autograd, whose two passes only allocate and launch.

A kernel's own checks and bookkeeping take several times as long as that. They would hold up a model whose GPU is
already waiting for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opgauge.deploy.opaque import OpaqueCall


def eager_function(call: OpaqueCall) -> Callable[..., Sequence[Tensor]]:
    """The quicker way to make this call. It never changes, since checkpointing needs every run to save the same."""
    if not call.is_replayed:
        return call.fused
    if not call.differentiated:
        return call.forward
    forward, backward, outputs = call.forward, call.backward, call.fused.outputs
    saved_places, gradient_places, count = call.saved_places, call.gradient_places, len(outputs)
    constant = [at for at, each in enumerate(outputs) if not each.requires_grad]
    sizes = [size for at in call.computed for size in call.fused.call.tensors[at].shape]

    def differentiate(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        known = *gradients, *backward(gradients, context.saved_tensors, sizes), None
        return tuple(map(known.__getitem__, gradient_places))

    guarded = once_differentiable(differentiate)

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: Tensor) -> Sequence[Tensor]:
            results = forward(*tensors)
            context.save_for_backward(*map((*tensors, *results).__getitem__, saved_places))
            if constant:
                context.mark_non_differentiable(*map(results.__getitem__, constant))
            return results[:count]

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            return (guarded if torch.is_grad_enabled() else differentiate)(context, *gradients)

    return Replayed.apply
