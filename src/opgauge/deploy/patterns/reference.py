"""A definition as a function of a flat list of arguments, and the dataflow of that function."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from opgauge.definitions.calling import flat_outputs
from opgauge.definitions.draws import LISTING_SEED, drawing
from opgauge.definitions.loaded import Example
from opgauge.definitions.operators import Defined
from opgauge.definitions.template import Template
from opgauge.deploy.patterns.dataflow import Dataflow, Step, Value, faking, stand_in
from opgauge.records.errors import BrokenDefinition

# A definition's forms are looked for in this many of its cases.
MOST_EXAMPLES = 500


@dataclass(frozen=True)
class Call:
    """The leaves of a case's arguments. For a reference that is a module, its weights follow them."""

    leaves: Sequence[Any]
    structure: TreeSpec
    # The position of the definition's case that it is modelled on.
    position: int = 0

    @property
    def example(self) -> Example:
        return Example(*tree_unflatten(self.leaves[: self.structure.num_leaves], self.structure))

    @property
    def weights(self) -> Sequence[Tensor]:
        return self.leaves[self.structure.num_leaves :]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.leaves if isinstance(each, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        given = iter(tensors)
        return replace(self, leaves=[next(given) if isinstance(each, Tensor) else each for each in self.leaves])

    def bound(self, function: Callable[..., Any], weights: int) -> Callable[..., Any]:
        """`function` as a function of the call's tensors. This many weights follow its positional arguments.

        An eager model calls this at every site. So where no argument is nested, their places are found only once.
        """
        constants = tuple(each for each in self.leaves if not isinstance(each, Tensor))
        tensor_at, constant_at = itertools.count(), itertools.count(len(self.tensors))
        leaves = [next(tensor_at if isinstance(each, Tensor) else constant_at) for each in self.leaves]
        places = replace(self, leaves=leaves)
        positional, keyword = (*places.example.positional, *places.weights[:weights]), places.example.keyword

        def nested(*tensors: Tensor) -> Any:
            call = self.with_tensors(tensors)
            example = call.example
            return function(*example.positional, *call.weights[:weights], **example.keyword)

        def flat(*tensors: Tensor) -> Any:
            values = tensors + constants
            return function(*[values[at] for at in positional], **{name: values[at] for name, at in keyword.items()})

        return flat if all(type(each) is int for each in (*positional, *keyword.values())) else nested


@dataclass(frozen=True)
class Pattern:
    """The dataflow of one call of a reference. `inputs` has a value for each of the call's tensors."""

    call: Call
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Step]

    @property
    def size(self) -> int:
        return sum(not step.is_move for step in self.steps)


class Reference:
    """A definition's reference on one device."""

    def __init__(self, defined: Defined) -> None:
        self.defined, self.name = defined, defined.loaded.definition.name
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._weights = defined.original.weights if defined.original else []
        self._patterns: dict[object, Pattern | None] = {}

    def __call__(self, call: Call) -> list[Any]:
        example, function = call.example, self.defined.reference
        # The judge ran it without autocast.
        with torch._C._DisableAutocast():
            if not isinstance(function, torch.nn.Module):
                return flat_outputs(function(*example.positional, **example.keyword))
            named = {each.name: tensor for each, tensor in zip(self._weights, call.weights, strict=True)}
            return flat_outputs(torch.func.functional_call(function, named, example.positional, dict(example.keyword)))

    def call_of(self, example: Example, change: Callable[[Tensor], Tensor]) -> Call:
        leaves, structure = tree_flatten((example.positional, dict(example.keyword)))
        call = Call([*leaves, *(each.tensor for each in self._weights)], structure)
        return call.with_tensors(list(map(change, call.tensors)))

    def text(self, call: Call) -> str | None:
        """The arguments of the case that stands for this call. A module's cases all have the module's own weights."""
        template = Template(call.example, self.defined.reference)
        for own, given in zip((each.tensor for each in self._weights), call.weights, strict=True):
            is_judged = not given.requires_grad or (own.requires_grad and template.gradients)
            if (own.shape, own.stride(), own.dtype) != (given.shape, given.stride(), given.dtype) or not is_judged:
                return None
        return str(template.arguments)

    @cached_property
    def examples(self) -> list[Example]:
        """The definition's own cases, without their values unless its code needs those."""

        def listed(device: str) -> list[Example]:
            with drawing(self.defined.loaded, torch.device(device), LISTING_SEED):
                return [make() for make in itertools.islice(self.defined.loaded.examples(), MOST_EXAMPLES)]

        with suppress(BrokenDefinition):
            return listed("meta")
        return listed("cpu")

    @cached_property
    def forms(self) -> list[Pattern]:
        """A pattern for each way in which the cases call the reference, whatever their sizes and floats.

        Each float is changed a little, so that it can be recognised among the steps' arguments.
        """
        found: dict[object, Pattern | None] = {}
        with torch.no_grad(), faking(self.mode):
            for position, example in enumerate(self.examples):
                call = self.call_of(example, lambda each: stand_in(each.detach(), self.defined.device))
                key = str(call.structure), *(_kind(each) for each in call.leaves)
                if key not in found:
                    leaves = [_marked(each, at) if type(each) is float else each for at, each in enumerate(call.leaves)]
                    found[key] = self.pattern(replace(call, leaves=leaves, position=position))
        return [each for each in found.values() if each is not None]

    @property
    def size(self) -> int:
        """The operators in its largest form. Of two sites that overlap, that of the larger reference is replaced."""
        return max((each.size for each in self.forms), default=0)

    def pattern(self, call: Call) -> Pattern | None:
        """It is None if the reference refuses the call, reads its values, or does more than return tensors."""
        key = str(call.structure), *(_layout(each) for each in call.leaves)
        if key not in self._patterns:
            self._patterns[key] = None
            with suppress(Exception), torch.enable_grad(), faking(self.mode):
                self._patterns[key] = self._traced(call.with_tensors(list(map(stand_in, call.tensors))))
        return self._patterns[key]

    def _traced(self, call: Call) -> Pattern | None:
        flow = Dataflow()
        inputs = list(map(flow.value_of, call.tensors))
        with flow:
            outputs = list(map(flow.value_of, self(call)))
        writes = any(each.root in inputs for step in flow.steps for each in step.written)
        is_computed = all(each.root.step is not None for each in outputs)
        return Pattern(call, inputs, outputs, flow.steps) if outputs and is_computed and not writes else None


def _kind(leaf: Any) -> object:
    return leaf.dim() if isinstance(leaf, Tensor) else "float" if type(leaf) is float else repr(leaf)


def _layout(leaf: Any) -> object:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else repr(leaf)


def _marked(number: float, position: int) -> float:
    """A number near this one that no code has as a constant."""
    return (number or 2.0**-40) * (1 - (position + 1) * 2.0**-40)
