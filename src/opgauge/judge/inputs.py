"""A case's inputs. The originals are never handed out: every party gets a copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opgauge.judge.values import draw_storage, torch_dtype
from opgauge.model.arguments import Constant, Dtype, TensorSpec
from opgauge.model.errors import Unjudgeable
from opgauge.ops.domains import Domain, Signed
from opgauge.ops.operator import Operator


@dataclass(frozen=True)
class Input:
    label: str
    parameter: str
    spec: TensorSpec
    storage: torch.Tensor

    def view(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.as_strided(self.spec.shape, self.spec.strides)


@dataclass(frozen=True)
class Call:
    """One copy of the arguments. `tensors` and their `storages` are in the order of the inputs."""

    positional: list[Any]
    keyword: dict[str, Any]
    tensors: list[torch.Tensor]
    storages: list[torch.Tensor]

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.positional, **self.keyword)


class Inputs:
    def __init__(self, operator: Operator, seed: int, device: torch.device) -> None:
        self._arguments = arguments = operator.arguments
        self._device = device
        self.named = operator.bind(arguments.positional, arguments.keyword)
        domains = operator.rule.values(self.named)
        given = [*zip(operator.parameters, arguments.positional, strict=False), *arguments.keyword.items()]
        self.originals: list[Input] = []
        for parameter, value in given:
            for label, spec in _labelled(parameter, value):
                domain = domains.get(parameter) or _default_domain(operator, parameter, spec)
                own_seed = f"{seed} {label} {(spec.shape, spec.dtype.name) if spec.seed is None else spec.seed}"
                self.originals.append(Input(label, parameter, spec, draw_storage(spec, domain, own_seed, device)))

    def copy(self) -> Call:
        return self._call([each.storage.clone() for each in self.originals], wide=False)

    def wide_copy(self) -> Call:
        """With every floating-point tensor and dtype argument in double precision."""
        storages = [each.storage.to(widen(each.storage.dtype), copy=True) for each in self.originals]
        return self._call(storages, wide=True)

    def _call(self, storages: list[torch.Tensor], *, wide: bool) -> Call:
        tensors = [each.view(storage) for each, storage in zip(self.originals, storages, strict=True)]
        remaining = iter(tensors)

        def real(value: Any) -> Any:
            match value:
                case TensorSpec():
                    return next(remaining)
                case list():
                    return [real(item) for item in value]
                case Dtype():
                    return widen(torch_dtype(value)) if wide else torch_dtype(value)
                case Constant(name=name):
                    return getattr(torch, name)
                case "cuda" | "cuda:0" | "torch.device('cuda')":
                    return self._device
                case "cpu" | "torch.device('cpu')":
                    return torch.device("cpu")
            return value

        positional = real(self._arguments.positional)
        keyword = {name: real(value) for name, value in self._arguments.keyword.items()}
        return Call(positional, keyword, tensors, storages)


def widen(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _labelled(label: str, value: Any) -> Iterator[tuple[str, TensorSpec]]:
    if isinstance(value, TensorSpec):
        yield label, value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _labelled(f"{label}[{position}]", item)


def _default_domain(operator: Operator, parameter: str, spec: TensorSpec) -> Domain:
    if parameter in operator.constrained and spec.values is None and spec.numel:
        raise Unjudgeable(f"`{parameter}` of {operator.name} cannot hold just any values, and the case gives none")
    return Signed()
