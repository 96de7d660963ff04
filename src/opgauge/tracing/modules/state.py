"""This module describes modules and their arguments without any tensor's values, so that equal ones can be merged."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

# A layer's number is its place in a cache. It does not make the layer another operator.
_LAYER_NUMBER = re.compile(r"layer_?(idx|id|index|number)")


class Unwritable(Exception):
    """This is raised, with the cause, for a module or a call that Python source cannot make again."""


@dataclass(frozen=True)
class State:
    """What a module is made of. Each table is by the dotted name within it."""

    classes: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]
    frozen: frozenset[str]
    # Attributes that are plain data, by the part's name and their own.
    settings: dict[tuple[str, str], Any]
    # The outlines of all other attributes, such as configs and activation functions.
    others: tuple[Hashable, ...]

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise Unwritable("it is lazy, so its constructor does not give its parameters' shapes")
        attributes = {
            (path, name): value
            for path, part in module.named_modules()
            for name, value in vars(part).items()
            if not name.startswith("_") and not _LAYER_NUMBER.fullmatch(name)
        }
        return cls(
            classes={path: type(part).__name__ for path, part in module.named_modules()},
            shapes={name: tuple(each.shape) for name, each in tensors.items()},
            dtypes={name: each.dtype for name, each in tensors.items()},
            frozen=frozenset(name for name, each in module.named_parameters() if not each.requires_grad),
            settings={place: value for place, value in attributes.items() if _is_plain(value)},
            others=tuple((place, outline(value)) for place, value in attributes.items() if not _is_plain(value)),
        )

    @property
    def form(self) -> dict[str, object]:
        """What only a constructor can give it: its parts, and its tensors' shapes."""
        return {**self.classes, **self.shapes}

    @property
    def key(self) -> Hashable:
        return outline((self.form, self.dtypes, self.settings)), self.frozen, self.others


def outline(value: Any) -> Hashable:
    """It is equal for values that differ only in their tensors' contents."""
    match value:
        case Tensor():
            strides = value.stride() if value.layout is torch.strided and not value.is_nested else None
            return strides and tuple(value.shape), strides, value.dtype, needs_gradient(value)
        case tuple() | list():
            return type(value).__name__, *map(outline, value)
        case dict():
            return tuple((outline(name), outline(each)) for name, each in value.items())
        case None | bool() | int() | float() | str() | slice() | torch.dtype():
            return repr(value)
    if is_config(value):
        return str(value.to_json_string())
    fields = sorted((name, repr(each)) for name, each in getattr(value, "__dict__", {}).items() if _is_plain(each))
    return getattr(value, "__qualname__", type(value).__qualname__), *fields


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_config(value: object) -> bool:
    """Whether it is a transformers config. That library may not be installed."""
    return not isinstance(value, type) and hasattr(type(value), "to_diff_dict")


def _is_plain(value: Any) -> bool:
    is_sequence = type(value) in (tuple, list)
    return all(map(_is_plain, value)) if is_sequence else value is None or type(value) in (bool, int, float, str)
