"""Turns a case's real arguments into argument text, and the judge's copies of them back into such arguments."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from opgauge.definitions.loaded import Example
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import DTYPES, MAX_INTEGER, Arguments, TensorSpec, contiguous_strides
from opgauge.records.definition import GRADIENTS

_Parameter = inspect.Parameter
# Stands for a leaf that the judge passes in each call.
_PASSED = object()


class Template:
    """The form of one case's arguments, without its tensors' values.

    Argument text holds only tensors, numbers, strings and flat lists. So a tuple, a dict or any other container is
    written as the list of its leaves. The judge passes the tensors and the numbers, and the template supplies the rest.
    A tensor's label is its parameter's name, or such as `tables[0]` inside a container.
    """

    def __init__(self, example: Example, reference: Callable[..., Any]) -> None:
        declared = declared_parameters(reference)
        self._count = len(example.positional)
        # Those that the case gives by position come first.
        self.parameters = tuple(dict.fromkeys([*_positional_names(declared, self._count), *example.keyword]))
        self.defaults = {
            each.name: each.default
            for each in declared
            if each.name not in self.parameters and type(each.default) in (bool, int, float)
        }
        given = self._named(example)
        self._trees = {name: tree_flatten(value) for name, value in given.items()}
        texts = {name: _described(value) for name, value in given.items()}
        self.gradients = tuple(label for label, tensor in self.tensors(example).items() if tensor.requires_grad)
        keyword = {name: texts[name] for name in example.keyword}
        keyword |= {GRADIENTS: list(self.gradients)} if self.gradients else {}
        self.arguments = parse_arguments(str(Arguments(list(texts.values())[: self._count], keyword)))
        for name, (leaves, structure) in self._trees.items():
            self._trees[name] = [_PASSED if _is_passed(each) else each for each in leaves], structure

    def tensors(self, example: Example) -> dict[str, torch.Tensor]:
        leaves = (each for name, value in self._named(example).items() for each in _labelled_leaves(name, value))
        return {label: leaf for label, leaf in leaves if isinstance(leaf, torch.Tensor)}

    def specs(self, arguments: Arguments) -> dict[str, TensorSpec]:
        """The tensors of some argument text of this form, by label."""
        named = [*zip(self.parameters, arguments.positional, strict=False), *arguments.keyword.items()]
        leaves = (each for name, value in named for each in _labelled_items(name, value))
        return {label: leaf for label, leaf in leaves if isinstance(leaf, TensorSpec)}

    def filled(
        self, positional: Sequence[Any], keyword: Mapping[str, Any], change: Callable[[str, torch.Tensor], torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the author's function takes them. `change` gets each tensor, with its label."""

        def restored(name: str, value: Any) -> Any:
            if name not in self._trees:
                return value
            own, structure = self._trees[name]
            passed = (
                change(label, each) if isinstance(each, torch.Tensor) else each
                for label, each in _labelled_items(name, value)
            )
            leaves = [new if old is _PASSED else old for old, new in zip(own, passed, strict=True)]
            return tree_unflatten(leaves, structure)

        by_position = [restored(name, value) for name, value in zip(self.parameters, positional, strict=False)]
        return by_position, {name: restored(name, value) for name, value in keyword.items()}

    def _named(self, example: Example) -> dict[str, Any]:
        return dict(zip(self.parameters, example.positional, strict=False)) | dict(example.keyword)


def declared_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those of a function, of a module's `forward` or of an operator's schema. A built-in function declares none."""
    function = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    if (schema := getattr(function, "_schema", None)) is not None:
        return [_Parameter(each.name, _Parameter.POSITIONAL_ONLY) for each in schema.arguments if not each.kwarg_only]
    with suppress(ValueError, TypeError):
        target = function.forward if isinstance(function, torch.nn.Module) else function
        return list(inspect.signature(target).parameters.values())
    return []


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout is not torch.strided or tensor.is_nested or name not in DTYPES:
        raise TypeError(f"a case cannot hold a tensor that is sparse, nested or of dtype {name}")
    shape, strides = tuple(tensor.shape), tensor.stride()
    return TensorSpec(shape, DTYPES[name], None if strides == contiguous_strides(shape) else strides)


def _positional_names(declared: list[inspect.Parameter], count: int) -> list[str]:
    names = [each.name for each in declared if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
    return list(itertools.islice(itertools.chain(names, (f"arg{at}" for at in range(len(names), count))), count))


def _is_passed(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) or type(leaf) in (bool, float) or _is_small_integer(leaf)


def _is_small_integer(leaf: object) -> bool:
    return type(leaf) is int and abs(leaf) <= MAX_INTEGER


def _described(value: Any) -> Any:
    def leaf(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return spec_of(each)
        if each is None or _is_passed(each) or type(each) is str:
            return each
        return str(each) if isinstance(each, torch.dtype) else f"<{type(each).__name__}>"

    leaves, structure = tree_flatten(value)
    return leaf(value) if structure.is_leaf() else list(map(leaf, leaves))


def _labelled_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    leaves, structure = tree_flatten(value)
    return _labelled_items(name, value if structure.is_leaf() else leaves)


def _labelled_items(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is list:
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
    else:
        yield name, value
