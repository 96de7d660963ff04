"""A definition's kernel on one of the cases that it was chosen for, as a model calls it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opgauge.definitions.calling import as_activation, flat_outputs
from opgauge.definitions.draws import LISTING_SEED, drawing, seeds_kept
from opgauge.definitions.template import Template
from opgauge.deploy.patterns.reference import Call, Reference
from opgauge.deploy.router import Counts, Installed, call_kernel
from opgauge.judge.accuracy.compare import same_bits
from opgauge.records.case import Case


class FusedCall:
    """A function of the case's tensors that can take the reference's place anywhere.

    A definition may let kernels overwrite some arguments, but the model may still need those. So the kernel is run once
    on the case when this is made, and from then on it gets a copy of whatever it overwrote.
    """

    def __init__(self, bind: Callable[[Call], Installed], reference: Reference, case: Case, counts: Counts) -> None:
        self.reference, self.case, self.counts = reference, case, counts
        # The positions of the tensors that it must not get, and of those that the reference updates too.
        self._copied: set[int] = set()
        self.written: list[int] = []
        self._copies_gradients = False
        with self.trying() as call:
            pattern = reference.pattern(call)
            assert pattern is not None
            # It has no real tensors.
            self.call = pattern.call
            self.kernel = bind(self.call)
            self.outputs = [each.tensor for each in pattern.outputs]
            self._find_writes(call)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        if self._copied:
            tensors = tuple(each.clone() if at in self._copied else each for at, each in enumerate(tensors))
        with torch._C._DisableAutocast():
            found = call_kernel(self.kernel, self.counts, tensors, {})
        outputs = self.reference(self.call.with_tensors(tensors)) if found is NotImplemented else flat_outputs(found)
        # The code after it may view its outputs, and so relies on their strides.
        outputs = [with_strides(own, like.stride()) for own, like in zip(outputs, self.outputs, strict=True)]
        for each in outputs if self._copies_gradients else ():
            if each.requires_grad:
                each.register_hook(lambda gradient: None if gradient is None else gradient.clone())
        return outputs

    @contextmanager
    def trying(self) -> Iterator[Call]:
        """Gives a real call of the case. Whatever is run meanwhile leaves no trace in the counts or the seeds."""
        defined, counts = self.reference.defined, self.counts.copy()
        with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast(), seeds_kept():
            with drawing(defined.loaded, defined.device, LISTING_SEED) as seed:
                example = defined.loaded.draw(self.case.position, seed, skips_ahead=True)
            trains = bool(Template(example, defined.reference).gradients)

            def own(tensor: Tensor) -> Tensor:
                moved = tensor.detach().to(defined.device, copy=isinstance(tensor, torch.nn.Parameter))
                return as_activation(moved) if trains and tensor.requires_grad else moved

            try:
                yield self.reference.call_of(example, own)
            finally:
                self.counts.clear()
                self.counts.update(counts)

    def _find_writes(self, call: Call) -> None:
        before = [each.detach().clone() for each in call.tensors]
        if outputs := [each for each in self(*call.tensors) if each.requires_grad]:
            gradients = [torch.rand_like(each) for each in outputs]
            given = [each.clone() for each in gradients]
            torch.autograd.grad(
                outputs, [each for each in call.tensors if each.requires_grad], given, allow_unused=True
            )
            self._copies_gradients = bool(_changed(gradients, given))
        changed, scratch = _changed(before, call.tensors), self._scratch(call)
        self._copied = {at for at in changed if at in scratch}
        self.written = [at for at in changed if at not in scratch]

    def _scratch(self, call: Call) -> set[int]:
        """The positions of the tensors that the definition lets a kernel overwrite."""
        defined = self.reference.defined
        labels = Template(call.example, defined.reference).tensors(call.example)
        return {at for at, label in enumerate(labels) if label.partition("[")[0] in defined.loaded.scratch}


def _changed(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[int]:
    pairs = enumerate(zip(before, after, strict=True))
    return [at for at, pair in pairs if not same_bits(*(each.detach().contiguous().flatten() for each in pair))]


def with_strides(tensor: Any, strides: Sequence[int]) -> Any:
    """The tensor itself if it has these strides, and otherwise a copy that has."""
    if tensor.stride() == strides:
        return tensor
    if all(size < 2 or own == wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
