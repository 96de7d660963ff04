"""This module fits a profile's call to a schema, and spells its arguments as `opgauge trace` would record them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import Any

from msgspec import Struct

from opgauge.cases.readers.profiles.calls import Call, Missing, Tensor
from opgauge.cases.readers.profiles.schemas import REQUIRED, Parameter, Schema, overloads_of
from opgauge.records.arguments import DTYPES, Arguments, Constant, Dtype, TensorSpec, value_text

# These follow the order of c10's enumerations, which a profile gives by number.
_SCALAR_TYPES = (
    "u8 i8 i16 i32 i64 f16 f32 f64 c32 c64 c128 b8 - - - bf16 - - - - - - - f8e5m2 f8e4m3fn f8e5m2fnuz f8e4m3fnuz "
    "u16 u32 u64"
)
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {number: DTYPES[name] for number, name in enumerate(_SCALAR_TYPES.split()) if name in DTYPES},
    "Layout": {0: Constant("strided")},
    "MemoryFormat": dict(enumerate(map(Constant, _FORMATS))),
}
_TYPES = {"int": (int,), "float": (float, int), "bool": (bool,), "Scalar": (int, float, bool), "str": (str,)}
# Python passes a number to these where their schema has a tensor.
_TAKE_NUMBERS = frozenset(
    f"aten::{name}{suffix}" for name in ("add", "sub", "mul", "div", "floor_divide") for suffix in ("", "_")
)


class Gap(Enum):
    """Something that a profile lacks, and what is done about it. Each completes "the profile lacks"."""

    STRIDES = "strides, so tensors are taken as contiguous"
    NUMBER = "the number in a call such as `x * 0.1`, so it is taken as 2 or 0.5"
    DIGITS = "digits after the sixth decimal place, so an `eps` of 0 is taken as 1e-7"
    DEFAULT = "some options, which are taken at their defaults"
    LIST_DTYPE = "the dtypes in a list of tensors, which are taken from other tensors of their shapes"
    ARGUMENT = "arguments that these calls need, so they are left out"
    SHAPES = "the shapes of these calls, so they are left out"


class Bound(Struct):
    """A call with its overload. It has no `arguments` if the profile lacks too much."""

    schema: Schema
    arguments: Arguments | None
    gaps: set[Gap]


class _Misfit(Exception):
    """This is raised when a value cannot be a parameter's, so the call is of another overload."""


class Binder:
    """A binder fits the calls of one profile. It is given all of them, since they tell it which dtypes are usual."""

    def __init__(self, calls: Iterable[Call], *, uses_a_gpu: bool) -> None:
        self._host = "cpu" if uses_a_gpu else "cuda"
        self._dtypes: dict[tuple[int, ...] | None, Counter[Dtype]] = defaultdict(Counter)
        for value in (value for call in calls for value in call.values or ()):
            if type(value) is Tensor and value.dtype and not value.may_be_a_number:
                self._dtypes[value.shape][value.dtype] += 1
                self._dtypes[None][value.dtype] += 1

    def bind(self, call: Call) -> Bound | None:
        """The overload that fits with the fewest gaps, if any fits."""
        fits = []
        for schema in overloads_of(call.name):
            if call.op in (None, schema.op) and call.values is not None:
                try:
                    bound = self._bound(call, call.values, schema)
                except _Misfit:
                    continue
                unrecorded = len(schema.parameters) - len(call.values)
                fits.append(((unrecorded, bound.arguments is None, len(bound.gaps)), bound))
        return min(fits, key=lambda each: each[0])[1] if fits else None

    def _bound(self, call: Call, recorded: list[Any], schema: Schema) -> Bound:
        parameters = schema.parameters
        # A later PyTorch may have added parameters, with defaults.
        added = [each.default for each in parameters[len(recorded) :]]
        if len(recorded) > len(parameters) or REQUIRED in added:
            raise _Misfit
        gaps: set[Gap] = set()
        # An old trace has no values, and may have a blank for a list of sizes.
        is_old = Missing.VALUE in recorded
        values = [self._value(*each, gaps, is_old) for each in zip(recorded, parameters, strict=False)] + added
        if Gap.ARGUMENT in gaps:
            return Bound(schema, None, {Gap.ARGUMENT})
        if call.name in _TAKE_NUMBERS and type(other := recorded[1]) is Tensor and other.may_be_a_number:
            values[1] = 2 if other.dtype is Dtype.i64 else 0.5
            gaps.add(Gap.NUMBER)
        for index, parameter in enumerate(parameters):
            # Only an execution trace names the overload, and only it rounds.
            if call.op and parameter.name in ("eps", "epsilon") and values[index] == 0:
                values[index] = 1e-7
                gaps.add(Gap.DIGITS)
        arguments = _without_defaults(parameters, values)
        if any(each.kind == "Device" and each.is_keyword for each in parameters) and not any(arguments.tensors()):
            arguments.keyword.setdefault("device", "cuda")
        return Bound(schema, arguments, gaps)

    def _value(self, value: Any, parameter: Parameter, gaps: set[Gap], is_old: bool) -> Any:
        kind = parameter.kind
        if value is Missing.VALUE and kind == "Tensor" and not parameter.is_list:
            raise _Misfit
        if value is Missing.BLANK:
            may_hide_a_value = kind == "str" or (is_old and parameter.is_list)
            if parameter.is_optional and not may_hide_a_value:
                return None
            if kind in ("int", "float", "bool", "Scalar") and not is_old:
                raise _Misfit
        if type(value) is Missing:
            is_needed = parameter.default is REQUIRED or (parameter.default is None and value is Missing.VALUE)
            gaps.add(Gap.ARGUMENT if is_needed else Gap.DEFAULT)
            return parameter.default
        if value is None and (parameter.is_optional or kind == "Tensor"):
            return None
        if parameter.is_list != (type(value) is list):
            raise _Misfit
        if not parameter.is_list:
            return self._item(value, kind, gaps, None)
        dtype = self._likely_dtype(value) if kind == "Tensor" else None
        return [self._item(each, kind, gaps, dtype) for each in value]

    def _item(self, value: Any, kind: str, gaps: set[Gap], likely: Dtype | None) -> Any:
        if value is Missing.VALUE:
            gaps.add(Gap.ARGUMENT)
            return None
        if kind == "Tensor" and type(value) is Tensor:
            if value.stride is None and len(value.shape) > 1:
                gaps.add(Gap.STRIDES)
            if value.dtype is None:
                gaps.add(Gap.LIST_DTYPE)
            return TensorSpec(value.shape, value.dtype or likely or Dtype.f32, value.stride)
        if kind in _ENUMERATIONS and type(value) is int:
            if value not in _ENUMERATIONS[kind]:
                gaps.add(Gap.ARGUMENT)
            return _ENUMERATIONS[kind].get(value)
        if kind == "Device" and type(value) is str:
            return self._host if value == "cpu" else "cuda"
        if type(value) in _TYPES.get(kind, ()) or (kind == "Tensor" and value is None):
            return float(value) if kind == "float" else value
        raise _Misfit

    def _likely_dtype(self, tensors: list[Any]) -> Dtype | None:
        """The commonest dtype among the profile's tensors of these shapes, or else among all of them."""
        shapes = {each.shape: None for each in tensors if type(each) is Tensor and each.dtype is None}
        seen = sum((self._dtypes[shape] for shape in shapes), Counter[Dtype]()) or self._dtypes[None]
        return max(seen, key=seen.__getitem__, default=None)


def _without_defaults(parameters: tuple[Parameter, ...], values: list[Any]) -> Arguments:
    """The dispatcher leaves out keywords and last arguments that equal their defaults, and case ids follow it."""
    positional, keyword, needed = [], {}, 0
    for parameter, value in zip(parameters, values, strict=True):
        is_default = parameter.default is not REQUIRED and (
            value == parameter.default
            if parameter.kind == "float"
            else value_text(value) == value_text(parameter.default)
        )
        if not parameter.is_keyword:
            positional.append(value)
            needed = needed if is_default else len(positional)
        elif not is_default:
            keyword[parameter.name] = value
    return Arguments(positional[:needed], keyword)
