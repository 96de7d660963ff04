"""This module works out the parameters that a kernel must declare, from its operator's schema."""

import difflib
import inspect
import keyword
import re
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from opgauge.ops import find_operator
from opgauge.ops.aten.dropped import DROPPED
from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import Case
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


@dataclass(frozen=True)
class KernelSignature:
    """The parameters and result of a kernel's function, as source text in Python and in C++."""

    # The operator's schema, as it is shown to people and to language models.
    schema: str
    python_parameters: str
    cpp_parameters: str
    cpp_returns: str


def signature_of(op: str, cases: list[Case]) -> KernelSignature:
    if op.startswith("aten.") and op not in DROPPED:
        return _from_schema(_schema(op))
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
    python = ", ".join(f"{name}={operator.defaults[name]!r}" if name in operator.defaults else name for name in names)
    cpp = ", ".join(f"{_ANYTHING} {name}" for name in names if name.isidentifier())
    return KernelSignature(f"{op}({python})", python, cpp, _ANYTHING)


def _schema(op: str) -> Any:
    try:
        return attrgetter(op)(torch.ops)._schema
    except AttributeError:
        known = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]
        near = difflib.get_close_matches(op.removesuffix(".default"), known, 4)
        hint = f"; it has {', '.join(near)}" if near else ""
        raise OpgaugeError(f"PyTorch {torch.__version__} has no operator {op}{hint}") from None


def _from_schema(schema: Any) -> KernelSignature:
    kinds = inspect.Parameter
    parameters = [
        kinds(
            f"{each.name}_" if keyword.iskeyword(each.name) else each.name,
            kinds.KEYWORD_ONLY if each.kwarg_only else kinds.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else kinds.empty,
        )
        for each in schema.arguments
    ]
    returns = [_cpp_type(str(each.type)) for each in schema.returns] or ["void"]
    return KernelSignature(
        str(schema),
        str(inspect.Signature(parameters, __validate_parameters__=False))[1:-1],
        ", ".join(f"{_cpp_type(str(each.type), each.name)} {each.name}" for each in schema.arguments),
        returns[0] if len(returns) == 1 else f"std::tuple<{', '.join(returns)}>",
    )


def _cpp_type(kind: str, name: str = "") -> str:
    if name == "layout":
        return _ANYTHING
    if outer := re.fullmatch(r"(Optional|List)\[(.*)\]", kind):
        return f"std::{'optional' if outer[1] == 'Optional' else 'vector'}<{_cpp_type(outer[2], name)}>"
    return _CPP_BY_NAME.get(name) or _CPP_TYPES.get(kind, _ANYTHING)
