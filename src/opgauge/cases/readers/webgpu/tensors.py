"""This module turns a port into a tensor's description.

Hugging Face's generators are not public. The formulas here are inferred from how its files use each field.
"""

import json
import math
import zlib
from contextlib import suppress
from typing import Any

import msgspec

from opgauge.cases.readers.webgpu.schema import Port
from opgauge.records.argument_text import integer_range, tensor_spec
from opgauge.records.arguments import Dtype, TensorSpec
from opgauge.records.distributions import pattern_values

# A pattern of up to this many elements is spelled out, since a rule may need to read a shape or an axis from it.
MOST_SPELLED = 64
FORMULA = "fillfloat32"
_FIXTURES = "#/fixtureArrays/"
_Number = int | float | bool


def port_tensor(port: Port, fixtures: Any, most_spelled: int = MOST_SPELLED) -> TensorSpec:
    """Raises ValueError or msgspec.ValidationError, with the cause."""
    plain, data = tensor_spec(port.shape, port.dtype.strip()), port.data or {}
    match port.data is not None, port.kind:
        case True, "values":
            return tensor_spec(port.shape, plain.dtype, values=listed_values(data.get("values"), fixtures))
        case True, "fillfloat32":
            formula = {key: plain_value(value) for key, value in data.items() if key != "kind"}
            # It is seeded from the formula's parameters, so that cases which differ in the file differ here.
            seed = zlib.crc32(json.dumps(formula, sort_keys=True).encode())
            return tensor_spec(port.shape, plain.dtype, seed=seed, scale=formula.get("scale"))
        case False, "normal" | "uniform" | "randint" | "q4pair":
            return _drawn(port, plain.dtype)
        case _, "constant":
            pattern = ["cycle", *listed_values([data.get("value", port.value)], fixtures)]
        case True, "negativeinfinity":
            pattern = ["cycle", -math.inf]
        case False, "empty":
            pattern = ["cycle", 0]
        case True, "cycle":
            pattern = ["cycle", *(listed_values(data.get("values"), fixtures) or [0] * (not plain.numel))]
        case True, "linspace":
            pattern = ["linspace", *listed_values([data.get("start"), data.get("end")], fixtures)]
        case False, "linearmod":
            pattern = ["modular", port.step, port.offset or 0, port.mod or 0]
        case True, _:
            raise ValueError(f"data of the kind {data.get('kind')!r} is unsupported")
        case _:
            raise ValueError(f"the distribution {port.dist!r} is unsupported")
    spec = tensor_spec(port.shape, plain.dtype, dist=pattern)
    if spec.dist is None or spec.numel > most_spelled:
        return spec
    values = pattern_values(spec.dist, spec.numel)
    return tensor_spec(port.shape, spec.dtype, values=values if spec.dtype.is_float else list(map(int, values)))


def listed_values(values: Any, fixtures: Any) -> list[_Number]:
    """Returns a list's numbers, which may be written as text, or be in the fixture that a `$ref` names."""
    if isinstance(values, dict):
        reference = str(values.get("$ref"))
        name = reference.removeprefix(_FIXTURES).replace("~1", "/").replace("~0", "~")
        if not isinstance(fixtures, dict) or name not in fixtures:
            raise ValueError(f"{reference!r} names none of the file's fixtureArrays")
        values = fixtures[name]
    return msgspec.convert(values, list[_Number], strict=False)


def plain_value(value: Any) -> Any:
    """JSON has one kind of number and ONNX no booleans, so 1, 1.0, "1" and true are one value."""
    if isinstance(value, list):
        return [plain_value(item) for item in value]
    if isinstance(value, dict):
        raise ValueError("an attribute that is an object, and not a tensor, is unsupported")
    if isinstance(value, str):
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value.strip(), _Number, strict=False)
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


def _drawn(port: Port, dtype: Dtype) -> TensorSpec:
    """Where the port gives no range that suits its dtype, the operator's rule chooses the values."""
    scale, offset = 1 if port.scale is None else port.scale, port.offset or 0
    # Each byte of `q4pair` holds two weights of four bits.
    low, high = (0, 256) if port.kind == "q4pair" else (port.min or 0, port.max)
    if high is None and port.kind == "uniform" and dtype.is_float:
        is_signed = port.offset is None if port.signed is None else port.signed
        low, high = offset - scale * is_signed, offset + scale
    if high is None or dtype is Dtype.b8:
        mean = ["normal", offset] if offset and dtype.is_float else None
        return tensor_spec(port.shape, dtype, seed=port.seed, scale=port.scale, dist=mean)
    if limits := integer_range(dtype):
        low, high = max(low, limits.start), min(high, limits.stop)
    if low == high:
        return tensor_spec(port.shape, dtype, dist=["cycle", low])
    name = "uniform" if dtype.is_float and port.kind != "randint" else "randint"
    return tensor_spec(port.shape, dtype, seed=port.seed, dist=[name, low, high])
