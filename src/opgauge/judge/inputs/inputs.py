"""A case's inputs. The originals are never handed to a kernel, which gets a copy."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from msgspec import structs

from opgauge.judge.inputs.guards import Guarded
from opgauge.judge.inputs.layout import fits_storage
from opgauge.judge.inputs.renewal import Renewal
from opgauge.judge.inputs.values import Variation, draw_storage, torch_dtype
from opgauge.ops.domains import Derived, Domain, Given, Signed
from opgauge.ops.operator import Operator
from opgauge.records.arguments import DTYPES, GENERATOR, Arguments, Constant, Dtype, TensorSpec
from opgauge.records.errors import Unjudgeable


@dataclass(frozen=True, slots=True)
class Input:
    """One tensor argument: its description, and the flat storage that holds its values."""

    label: str
    parameter: str
    spec: TensorSpec
    domain: Domain
    storage: torch.Tensor

    def view(self, storage: torch.Tensor) -> torch.Tensor:
        offset = int(storage.storage_offset()) + storage.numel() - self.spec.span
        return storage.as_strided(self.spec.shape, self.spec.strides, offset)


@dataclass(frozen=True)
class Call:
    """One copy of the arguments. `tensors`, their `storages` and any `guards` are in the order of the inputs."""

    positional: list[Any]
    keyword: dict[str, Any]
    tensors: list[torch.Tensor]
    storages: list[torch.Tensor]
    guards: list[Guarded] = field(default_factory=list)

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.positional, **self.keyword)


class Inputs:
    """Seeded values for every tensor of a call."""

    def __init__(self, operator: Operator, seed: int, device: torch.device, variation: Variation | None = None) -> None:
        self.variation = variation or Variation()
        self.operator = operator
        self._seed = seed
        self._device = device
        arguments = operator.arguments
        self.named = operator.bind(arguments.positional, arguments.keyword)
        domains = operator.rule.values(self.named)
        given = [*zip(operator.parameters, arguments.positional, strict=False), *arguments.keyword.items()]
        # Every copy of the arguments has the same one, so that each call draws other numbers.
        has_generator = any(value == GENERATOR for _, value in given)
        self.generator = torch.Generator(device).manual_seed(seed) if has_generator else None
        self.originals: list[Input] = []
        for parameter, value in given:
            for label, spec in _labelled(parameter, value):
                domain = domains.get(label) or domains.get(parameter) or _default_domain(operator, parameter, spec)
                if isinstance(domain, Given):
                    self.originals.append(Input(label, parameter, spec, domain, torch.empty(0)))
                    continue
                own_seed = f"{seed} {label} {(spec.shape, spec.dtype.name) if spec.seed is None else spec.seed}"
                storage = draw_storage(spec, domain, self.variation, own_seed, device, getattr(self.named, "dim", None))
                self.originals.append(Input(label, parameter, spec, domain, storage))
        self._take_given(str(seed))
        self._derive()

    @property
    def are_sensitive(self) -> bool:
        """Whether the values may be large or off centre, so that the answer is sensitive to their rounding."""
        if self.variation.is_sensitive is not None:
            return self.variation.is_sensitive
        is_shaped = any(each.spec.fill or (each.spec.dist and each.spec.dtype.is_float) for each in self.originals)
        return self.variation.scale > 1 or self.variation.shift != 0 or is_shaped

    def redrawn(self, seed: int | None = None) -> "Inputs":
        return Inputs(self.operator, ~self._seed if seed is None else seed, self._device, self.variation)

    def renewed(self, turn: int) -> "Inputs":
        """Other values of the same domains for each turn. The same turn always gives the same values."""
        return next(self.turns(turn))

    def turns(self, first: int = 0, *, as_views: bool = False) -> Iterator["Inputs"]:
        """The renewed inputs of each turn. `Renewal` explains `as_views`."""
        renewals = [
            Renewal(each.spec, each.domain, each.storage, self.variation, f"{self._seed} {each.label}", as_views)
            for each in self.originals
        ]

        def renewed(turn: int) -> Inputs:
            inputs = copy.copy(self)
            inputs.originals = [
                Input(each.label, each.parameter, each.spec, each.domain, renewal.storage(turn))
                for each, renewal in zip(self.originals, renewals, strict=True)
            ]
            inputs._take_given(f"{self._seed} turn {turn}")
            inputs._derive()
            return inputs

        return map(renewed, itertools.count(first))

    def with_values(self, values: Callable[[Input], torch.Tensor]) -> "Inputs":
        """Returns inputs in which each tensor has the storage that `values` gives for it."""
        changed = copy.copy(self)
        changed.originals = [replace(each, storage=values(each)) for each in self.originals]
        changed._derive()
        return changed

    def narrowed(self, positions: Collection[int], dim: int, start: int, length: int) -> "Inputs":
        """The inputs of a smaller call, in which the tensors at these positions are cut along one dimension."""

        def cut(original: Input) -> Input:
            values = original.view(original.storage).narrow(dim, start, length).clone()
            spec = structs.replace(original.spec, shape=tuple(values.shape), stride=values.stride(), offset=0)
            return replace(original, spec=spec, storage=values.as_strided((values.numel(),), (1,)))

        narrow = copy.copy(self)
        narrow.originals = [cut(each) if at in positions else each for at, each in enumerate(self.originals)]
        specs, given = (
            (each.spec for each in narrow.originals),
            {each.label: each.view(each.storage) for each in narrow.originals},
        )
        arguments = self.operator.arguments.map(lambda each: next(specs) if isinstance(each, TensorSpec) else each)
        narrow.operator = replace(self.operator, arguments=arguments, given=lambda _: given)
        narrow.named = narrow.operator.bind(arguments.positional, arguments.keyword)
        return narrow

    def on_host(self, operator: Operator) -> "Inputs":
        """The same values in the host's memory, as the inputs of `operator`."""
        moved = copy.copy(self)
        moved._device = torch.device("cpu")
        moved.originals = [replace(each, storage=each.storage.cpu()) for each in self.originals]
        given = {each.label: each.view(each.storage) for each in moved.originals}
        moved.operator = replace(operator, given=lambda _: given)
        return moved

    def lent(self, *, copying: Collection[int] = ()) -> Call:
        """The originals themselves, for a baseline that is known to change only those that it gets copies of."""
        storages = (each.storage for each in self.originals)
        return self._call([each.clone() if at in copying else each for at, each in enumerate(storages)])

    def copy(self) -> Call:
        return self._call([each.storage.clone() for each in self.originals])

    def guarded_copy(self, *, reusing: Call | None = None) -> Call:
        """For a kernel. `reusing` puts these values at the addresses of an earlier copy."""
        guards = reusing.guards if reusing else [Guarded(each.storage.nbytes, self._device) for each in self.originals]
        pairs = zip(guards, self.originals, strict=True)
        storages = [guard.flat(each.storage.dtype).copy_(each.storage) for guard, each in pairs]
        call = self._call(storages)
        return Call(call.positional, call.keyword, call.tensors, storages, guards)

    def beside_originals(
        self, call: Call, leaving_out: Collection[int]
    ) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """Pairs each of a call's storages with its original. None if one has lost its memory, and cannot be read."""
        pairs = enumerate(zip(call.storages, self.originals, strict=True))
        kept = [(storage, original.storage) for at, (storage, original) in pairs if at not in leaving_out]
        return kept if all(fits_storage(storage) for storage, _ in kept) else None

    def wide_copy(self) -> Call:
        """With every floating-point tensor and dtype argument in double precision."""
        if self.variation.is_edge:
            # Some operators misread an unusual layout, and the oracle must not repeat the baseline's mistake.
            views = [each.view(each.storage) for each in self.originals]
            tensors = [view.to(widen(view.dtype), copy=True, memory_format=torch.contiguous_format) for view in views]
            return self._call([tensor.view(-1) for tensor in tensors], tensors, wide=True)
        return self._call([each.storage.to(widen(each.storage.dtype), copy=True) for each in self.originals], wide=True)

    def _take_given(self, seed: str) -> None:
        if any(isinstance(each.domain, Given) for each in self.originals):
            given, offset = self.operator.given(seed), self.variation.offset
            self.originals = [
                _laid_out(each, given[each.label], offset) if isinstance(each.domain, Given) else each
                for each in self.originals
            ]

    def _derive(self) -> None:
        """Fills the arguments that come from the forward operator, in whatever dtype it gives them here."""
        if not any(isinstance(each.domain, Derived) and each.spec.values is None for each in self.originals):
            return
        call = self.copy()
        derived = self.operator.rule.derive(self.operator.bind(call.positional, call.keyword))
        for position, each in enumerate(self.originals):
            if each.label in derived and each.spec.values is None:
                self.originals[position] = _holding(each, derived[each.label])

    def _call(
        self, storages: list[torch.Tensor], tensors: list[torch.Tensor] | None = None, *, wide: bool = False
    ) -> Call:
        tensors = tensors or [each.view(storage) for each, storage in zip(self.originals, storages, strict=True)]
        arguments = real_arguments(self.operator.arguments, tensors, self._device, self.generator, wide=wide)
        return Call(arguments.positional, arguments.keyword, tensors, storages)


def real_arguments(
    described: Arguments,
    tensors: list[torch.Tensor],
    device: torch.device,
    generator: torch.Generator | None,
    *,
    wide: bool = False,
) -> Arguments:
    """The arguments with PyTorch's own objects in place of their descriptions."""
    remaining = iter(tensors)

    def real(value: Any) -> Any:
        match value:
            case TensorSpec():
                return next(remaining)
            case Dtype():
                return widen(torch_dtype(value)) if wide else torch_dtype(value)
            case Constant(name=name):
                return generator if value == GENERATOR else getattr(torch, name)
            case "cuda" | "cuda:0" | "torch.device('cuda')":
                return device
            case "cpu" | "torch.device('cpu')":
                return torch.device("cpu")
        return value

    return described.map(real)


def widen(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _laid_out(slot: Input, values: torch.Tensor, offset: int) -> Input:
    """With these values, in the slot's own dtype and layout."""
    spec, dtype = slot.spec, torch_dtype(slot.spec.dtype)
    offset = (offset or spec.offset) if spec.numel else 0
    is_dense = spec.span == spec.numel and values.untyped_storage().nbytes() == spec.nbytes
    if is_dense and not offset and (values.dtype, values.stride()) == (dtype, spec.strides):
        return replace(slot, storage=values.as_strided((spec.span,), (1,), 0))
    held = replace(slot, storage=torch.zeros(offset + spec.span, dtype=dtype, device=values.device))
    stored = tuple(slice(None) if step else slice(1) for step in spec.strides)
    held.view(held.storage)[stored] = values[stored].to(dtype)
    return held


def _holding(slot: Input, values: torch.Tensor) -> Input:
    """With the recorded strides, if those give every element a place of its own."""
    spec = slot.spec
    keeps_strides = tuple(values.shape) == spec.shape and spec.span >= spec.numel and 0 not in spec.strides
    dtype = DTYPES[str(values.dtype).removeprefix("torch.")]
    spec = structs.replace(spec, dtype=dtype, offset=0) if keeps_strides else TensorSpec(tuple(values.shape), dtype)
    held = replace(slot, spec=spec, storage=values.new_zeros(spec.span))
    held.view(held.storage).copy_(values)
    return held


def _labelled(label: str, value: Any) -> Iterator[tuple[str, TensorSpec]]:
    if isinstance(value, TensorSpec):
        yield label, value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _labelled(f"{label}[{position}]", item)


def _default_domain(operator: Operator, parameter: str, spec: TensorSpec) -> Domain:
    if parameter in operator.constrained and spec.values is None and spec.dist is None and spec.numel:
        raise Unjudgeable(f"`{parameter}` of {operator.name} cannot hold just any values, and the case gives none")
    return Signed()
