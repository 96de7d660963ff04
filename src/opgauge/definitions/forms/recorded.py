"""Loads a Python definition whose cases are the calls that a model makes of it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from opgauge.definitions import model_calls
from opgauge.definitions.forms.python import PythonDefinition
from opgauge.definitions.loaded import Example
from opgauge.definitions.model_calls import ModelCall, SeenTensor
from opgauge.definitions.structure import is_table
from opgauge.records.definition import Definition

# A tensor of floats that is larger than this is data, whatever it looks like.
MOST_TABLE_BYTES = 16 * 2**20
# A new model's weights may be all equal, which would hide a kernel that misreads them.
LEAST_SPREAD = 0.25


class RecordedDefinition(PythonDefinition):
    """Its cases are the model's calls, and then the smallest of the file's own cases."""

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        assert definition.snapshot is not None
        content = dict(definition.snapshot.files)[definition.snapshot.entry + model_calls.SUFFIX]
        self.recorded = model_calls.decoded(content, self.path)
        self._like = cache(self._own_example)

    def examples(self) -> Iterator[Callable[[], Example]]:
        yield from (partial(self._drawn, each) for each in self.recorded.calls)
        yield self._smallest

    def draw(self, position: int, seed: Callable[[int], None], *, skips_ahead: bool) -> Example:
        seed(position)
        return list(self.examples())[position]()

    def _smallest(self) -> Example:
        make = next(itertools.islice(super().examples(), self.recorded.smallest, None))
        return replace(make(), calls=None, count=0)

    def _own_example(self, position: int) -> Example:
        """Without its values, unless the file's code needs them."""
        with suppress(Exception), torch.device("meta"):
            return next(itertools.islice(super().examples(), position, None))()
        return next(itertools.islice(super().examples(), position, None))()

    def _drawn(self, call: ModelCall) -> Example:
        like = self._like(call.like)
        leaves, structure = tree_flatten((like.positional, dict(like.keyword)))
        new = [
            own if seen is None else _drawn(seen) if isinstance(seen, SeenTensor) else seen
            for own, seen in zip(leaves, call.leaves, strict=True)
        ]
        positional, keyword = tree_unflatten(new, structure)
        return Example(positional, keyword, {self.recorded.model: call.count})


def seen_tensor(tensor: Tensor, like: Tensor) -> SeenTensor:
    """Describes a real tensor. `like` gives its layout, and whether it requires a gradient."""
    described = partial(
        SeenTensor,
        shape=tuple(like.shape),
        strides=like.stride(),
        dtype=str(like.dtype).removeprefix("torch."),
        requires_grad=like.requires_grad,
    )
    tensor = tensor.detach()
    may_be_table = not like.requires_grad and tensor.nbytes <= MOST_TABLE_BYTES
    if not tensor.is_floating_point() or not tensor.numel() or (may_be_table and is_table(tensor, is_alone=False)):
        return described(values=tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    sample = tensor.flatten()[: 2**20].float().nan_to_num(0, 0, 0)
    deviation, mean = map(float, torch.std_mean(sample, correction=0))
    deviation = deviation or LEAST_SPREAD * (abs(mean) or 1)
    return described(mean=mean, deviation=deviation, is_positive=bool(sample.min() > 0))


def _drawn(seen: SeenTensor) -> Tensor:
    dtype: torch.dtype = getattr(torch, seen.dtype)
    tensor = torch.empty_strided(seen.shape, seen.strides, dtype=dtype)
    if tensor.numel() and not tensor.is_meta:
        if seen.values is not None:
            values = torch.frombuffer(bytearray(seen.values), dtype=dtype).view(seen.shape)
        else:
            values = torch.randn(seen.shape).mul_(seen.deviation).add_(seen.mean)
            values = values.abs_() if seen.is_positive else values
        # A broadcast dimension has one element to write.
        distinct = tuple(slice(None if step else 1) for step in seen.strides)
        tensor[distinct] = values[distinct].to(tensor.device)
    return tensor.requires_grad_(seen.requires_grad)
