"""A schema lists the parameters of one of ATen's overloads. They come from the file that PyTorch is generated from."""

import ast
import re
from collections import defaultdict
from functools import cache
from importlib.resources import files
from typing import Any

from msgspec import Struct

from opgauge.records.arguments import Constant, Dtype

# Autograd's and the tracer's own bookkeeping, which no kernel could stand for.
BOOKKEEPING = frozenset(
    f"aten::{name}" for name in ("detach", "detach_", "alias", "lift_fresh", "record_stream", "set_", "promote_types")
)
REQUIRED = object()
_NAMED_DEFAULTS = {"Mean": 1, "long": Dtype.i64, "contiguous_format": Constant("contiguous_format")}
_TYPE = re.compile(r"(\w+)(\??)(\[(\d*)\])?(\??)")


class Parameter(Struct, frozen=True):
    """One parameter. `kind` is its type, or its items' type if it is a list, as in "Tensor" or "int"."""

    name: str
    kind: str
    is_list: bool
    is_optional: bool
    is_keyword: bool
    default: Any


class Schema(Struct, frozen=True):
    """One overload, such as "aten.add.Tensor". On the devices in `composite_on`, it only calls other operators."""

    op: str
    parameters: tuple[Parameter, ...]
    composite_on: tuple[str, ...]


@cache
def overloads_of(name: str) -> tuple[Schema, ...]:
    """The overloads of an operator such as "aten::add" in the installed PyTorch."""
    return tuple(map(_schema, _declarations().get(name, ())))


@cache
def _declarations() -> dict[str, list[dict[str, Any]]]:
    import yaml

    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_bytes()
    by_name = defaultdict(list)
    for entry in yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        by_name["aten::" + re.split(r"[.(]", entry["func"], maxsplit=1)[0]].append(entry)
    return by_name


def _schema(entry: dict[str, Any]) -> Schema:
    from torchgen.model import FunctionSchema

    parsed = FunctionSchema.parse(entry["func"])
    positional = len(parsed.arguments.flat_positional)
    parameters = tuple(_parameter(each, index >= positional) for index, each in enumerate(parsed.arguments.flat_all))
    keys = {key.strip() for listed in entry.get("dispatch", ()) for key in listed.split(",")}
    is_structured = "structured" in entry or "structured_delegate" in entry
    is_composite = not is_structured and ("CompositeImplicitAutograd" in keys or "dispatch" not in entry)
    return Schema(
        f"aten.{parsed.name.name}.{parsed.name.overload_name or 'default'}",
        parameters,
        tuple(device for device in ("cpu", "cuda") if is_composite and device.upper() not in keys),
    )


def _parameter(argument: Any, is_keyword: bool) -> Parameter:
    spelled, text = str(argument.type), argument.default
    kind, _, brackets, length, _ = _TYPE.findall(spelled)[0]
    default = REQUIRED if text is None else _NAMED_DEFAULTS[text] if text in _NAMED_DEFAULTS else ast.literal_eval(text)
    if length and type(default) is int:
        default = [default] * int(length)
    kind = "int" if kind in ("SymInt", "DeviceIndex") else kind.removeprefix("Sym").replace("Bool", "bool")
    return Parameter(argument.name, kind, bool(brackets), spelled.endswith("?"), is_keyword, default)
