"""This module works out the parameters that a kernel must declare, from its operator's schema."""

import difflib
import inspect
import keyword
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import torch

from opgauge.definitions.draws import LISTING_SEED, drawing
from opgauge.definitions.loading import load_definition
from opgauge.definitions.template import declared_parameters
from opgauge.ops import find_operator
from opgauge.ops.aten.dropped import DROPPED
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Dtype, TensorSpec
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD, GRADIENTS, Form, definition_name
from opgauge.records.errors import OpgaugeError, Unjudgeable

_CPP_TYPES = {
    "Tensor": "at::Tensor",
    "int": "int64_t",
    "float": "double",
    "number": "double",
    "bool": "bool",
    "str": "std::string",
    "Device": "at::Device",
}
# A schema calls these integers.
_CPP_BY_NAME = {"dtype": "at::ScalarType", "memory_format": "at::MemoryFormat"}
_ANYTHING = "pybind11::object"
_NOT_DATA = (Dtype.i32, Dtype.i64, Dtype.b8)
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class KernelSignature:
    """The parameters and result of a kernel's function, as source text in Python and in C++."""

    # The operator's schema, as it is shown to people and to language models.
    schema: str
    python_parameters: str
    cpp_parameters: str
    cpp_returns: str
    # For a KernelBench task, whose solution is a module: the parameters of its constructor.
    constructor: str | None = None
    # The tensor parameters, as Python expressions in their order, and how well each suits as an operand: 0 is best.
    tensors: Mapping[str, int] = field(default_factory=dict)
    is_pointwise: bool = False


def signature_of(op: str, cases: list[Case]) -> KernelSignature:
    if cases and cases[0].definition is not None:
        return _from_definition(cases)
    if op.startswith("aten.") and op not in DROPPED:
        return _from_overload(_overload(op), cases)
    if not cases:
        raise OpgaugeError(f"{op}: no case of it is known; name a source that has one")
    try:
        operators = [find_operator(op, parse_arguments(case.args), "cpu") for case in cases[:50]]
    except Unjudgeable as error:
        raise OpgaugeError(f"{op}: {error}") from None
    operator = max(operators, key=lambda each: len(each.parameters))
    # The members of an ONNX list of any length are named `inputs[0]` and so on.
    names = list(
        dict.fromkeys([*(re.sub(r"(.*)\[.*", r"*\1", each) for each in operator.parameters), *operator.defaults])
    )
    # An optional input may come before a required one, where Python allows no default.
    required = max((at + 1 for at, name in enumerate(names) if name not in operator.defaults), default=0)
    python = ", ".join([*names[:required], *(f"{name}={operator.defaults[name]!r}" for name in names[required:])])
    cpp = ", ".join(f"{_ANYTHING} {name}" for name in names if name.isidentifier())
    tensors = _tensors(operators[0].parameters, cases[0])
    return KernelSignature(f"{op}({python})", python, cpp, _ANYTHING, tensors=tensors)


def data_first(arguments: Mapping[_Key, Any]) -> list[_Key]:
    """The keys of the tensors among some arguments: data first, then scales and biases, then indices and masks."""
    specs = {key: spec for key, spec in arguments.items() if isinstance(spec, TensorSpec)}
    return sorted(specs, key=lambda key: (specs[key].dtype in _NOT_DATA, len(specs[key].shape) < 2))


def _tensors(names: Sequence[str], case: Case) -> dict[str, int]:
    given: dict[str, Any] = {}
    for name, value in zip(names, parse_arguments(case.args).positional, strict=False):
        given |= {f"{name}[0]": value[0]} if isinstance(value, list) and value else {name: value}
    ranked = data_first(given)
    return {name: ranked.index(name) for name in given if name in ranked}


def _from_definition(cases: list[Case]) -> KernelSignature:
    """Its `schema` is the definition's own text, with a line on what the kernel must do beyond the obvious."""
    definition = cases[0].definition
    assert definition is not None
    with tempfile.TemporaryDirectory(prefix="opgauge-") as scratch:
        try:
            loaded = load_definition(definition, Path(scratch))
            with drawing(loaded, torch.device("meta"), LISTING_SEED):
                reference = loaded.reference()
        except Unjudgeable as error:
            raise OpgaugeError(str(error)) from None
    declared, arguments = declared_parameters(reference), parse_arguments(cases[0].args)
    kinds, notes = inspect.Parameter, [loaded.source().strip()]
    parameters = [_plain(each) for each in declared] or [
        kinds(name, kinds.POSITIONAL_OR_KEYWORD)
        for name in (*(f"arg{at}" for at in range(len(arguments.positional))), *arguments.keyword)
        if name != GRADIENTS
    ]
    constructor = None
    if definition.form is Form.KERNELBENCH:
        constructor = _text(map(_plain, inspect.signature(type(reference)).parameters.values()))
        notes.append("ModelNew must create the same parameters in the same order. Their values are varied.")
    elif isinstance(reference, torch.nn.Module):
        weights = [definition_name(name) for name, _ in (*reference.named_parameters(), *reference.named_buffers())]
        weights = [
            f"_{name}" if name[0].isdigit() or name in {each.name for each in parameters} else name for name in weights
        ]
        given = len(arguments.positional)
        parameters[given:given] = [kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in weights]
        notes += (
            ["The kernel gets the module's parameters and buffers after its positional arguments."] if weights else []
        )
    if any(case.op.endswith(BACKWARD) for case in cases):
        notes.append("The backward pass is judged too, so the kernel needs a torch.autograd.Function.")
    cpp = ", ".join(f"{_ANYTHING} {each.name}" for each in parameters)
    tensors = _tensors([each.name for each in parameters], cases[0])
    return KernelSignature("\n\n".join(filter(None, notes)), _text(parameters), cpp, _ANYTHING, constructor, tensors)


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without what the kernel's file has not imported: its annotation, and a default that is no literal."""
    default = parameter.default
    is_literal = default is parameter.empty or isinstance(default, bool | int | float | str | tuple | torch.dtype)
    kind = max(parameter.kind, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return parameter.replace(annotation=parameter.empty, default=default if is_literal else None, kind=kind)


def _text(parameters: Iterable[inspect.Parameter]) -> str:
    return str(inspect.Signature(list(parameters), __validate_parameters__=False))[1:-1]


def _overload(op: str) -> Any:
    with suppress(AttributeError):
        if isinstance(found := attrgetter(op)(torch.ops), torch._ops.OpOverload):
            return found
    known = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]
    near = difflib.get_close_matches(op.removesuffix(".default"), known, 4)
    hint = f"; it has {', '.join(near)}" if near else ""
    raise OpgaugeError(f"PyTorch {torch.__version__} has no operator {op}{hint}")


def _from_overload(overload: Any, cases: list[Case]) -> KernelSignature:
    kinds, schema = inspect.Parameter, overload._schema
    parameters = [
        kinds(
            f"{each.name}_" if keyword.iskeyword(each.name) else each.name,
            kinds.KEYWORD_ONLY if each.kwarg_only else kinds.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else kinds.empty,
        )
        for each in schema.arguments
    ]
    returns = [_cpp_type(str(each.type)) for each in schema.returns] or ["void"]
    names = [each.name for each in parameters]
    declared = [name for name, each in zip(names, schema.arguments, strict=True) if str(each.type) == "Tensor"]
    return KernelSignature(
        str(schema),
        _text(parameters),
        ", ".join(f"{_cpp_type(str(each.type), each.name)} {each.name}" for each in schema.arguments),
        returns[0] if len(returns) == 1 else f"std::tuple<{', '.join(returns)}>",
        tensors=_tensors(names, cases[0]) if cases else {name: at for at, name in enumerate(declared)},
        is_pointwise=torch.Tag.pointwise in overload.tags,
    )


def _cpp_type(kind: str, name: str = "") -> str:
    if name == "layout":
        return _ANYTHING
    if outer := re.fullmatch(r"(Optional|List)\[(.*)\]", kind):
        return f"std::{'optional' if outer[1] == 'Optional' else 'vector'}<{_cpp_type(outer[2], name)}>"
    return _CPP_BY_NAME.get(name) or _CPP_TYPES.get(kind, _ANYTHING)
