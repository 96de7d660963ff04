"""This module converts one case of a bench.json or a test.json. The two have one schema, and use different fields."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from opgauge.cases.merging.rows import CaseMetadata
from opgauge.cases.readers.webgpu.metric import evaluate_metric
from opgauge.cases.readers.webgpu.ports import SCAN, arrange_ports
from opgauge.records.argument_text import tensor_spec
from opgauge.records.arguments import OUTPUT_COUNT, Arguments, TensorSpec
from opgauge.records.case import Expected

# This is ONNX's own default. Golden outputs only check the oracle, and are often written to few digits.
EXPECTED_RELATIVE = 1e-3
_FIXTURES = "#/fixtureArrays/"


class _Port(Struct):
    """An input or an output, as the file describes it."""

    dtype: str
    shape: list[int]
    dist: str = "normal"
    seed: int | None = None
    scale: float | None = None
    data: dict[str, Any] | None = None
    tolerance: float = 1e-7


class _Metric(Struct):
    """A formula for a case's work, such as the bytes that it moves."""

    type: str
    value: str | float


class _Bench(Struct):
    """The `bench` object of a case, which says how its speed is to be reported."""

    primary: bool = False
    metrics: list[_Metric] = []


class _CaseEntry(Struct):
    """One entry in the file's list of cases."""

    inputs: dict[str, _Port]
    name: str | None = None
    outputs: dict[str, _Port] = {}
    preset: str | None = None
    attrs: dict[str, Any] = {}
    bench: _Bench = msgspec.field(default_factory=_Bench)


# The extra names need nothing done: every case is judged on every device, and NaN must match the oracle's.
_CASE_FIELDS = {*_CaseEntry.__struct_fields__, "provenance", "skipGpu"}
_PORT_FIELDS = {*_Port.__struct_fields__, "allowNaN"}


class ConvertedCase(Struct):
    """An entry as our arguments and metadata, with the names of its fields that were ignored."""

    arguments: Arguments
    metadata: CaseMetadata
    unsupported: set[str]
    # Whether an input asked for a formula, and got seeded values instead.
    has_formula: bool


def convert_case(op: str, entry: Any, fixtures: Any) -> ConvertedCase:
    """Raises ValueError or msgspec.ValidationError, with the cause."""
    case = msgspec.convert(entry, _CaseEntry, strict=False)
    case.attrs = {name: _attribute(value) for name, value in case.attrs.items()}
    inputs = arrange_ports(op, "inputs", list(case.inputs))
    outputs = arrange_ports(op, "outputs", list(case.outputs))
    tensors = [None if name is None else _tensor(name, case.inputs[name], fixtures) for name in inputs]
    counted = {OUTPUT_COUNT: len(outputs)} if len(outputs) > 1 and op != SCAN else {}
    all_given = all(tensor is None or tensor.values is not None for tensor in tensors)
    expected = tuple(_expected(outputs, case, fixtures)) if all_given else ()
    return ConvertedCase(
        Arguments(tensors, case.attrs | counted),
        CaseMetadata(case.name, case.preset, case.bench.primary, _metric_bytes(case), expected),
        set(_unsupported(entry, case)),
        any(_kind(port) == "fillfloat32" for port in case.inputs.values()),
    )


def _attribute(value: Any) -> Any:
    """JSON has one kind of number and ONNX no booleans, so 1, 1.0, "1" and true are one value."""
    if isinstance(value, list):
        return [_attribute(item) for item in value]
    if isinstance(value, dict):
        raise ValueError("an attribute that is an object is unsupported")
    if isinstance(value, str):
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value.strip(), int | float | bool, strict=False)
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


def _kind(port: _Port) -> str | None:
    return None if port.data is None else str(port.data.get("kind")).strip().lower()


def _tensor(name: str, port: _Port, fixtures: Any) -> TensorSpec:
    if port.dist.strip().lower() != "normal":
        raise ValueError(f"{name!r}: the distribution {port.dist!r} is unsupported; only 'normal' is")
    if port.data is None:
        return tensor_spec(port.shape, port.dtype.strip(), seed=port.seed, scale=port.scale)
    if _kind(port) == "values":
        return tensor_spec(port.shape, port.dtype.strip(), values=_values(port.data.get("values"), fixtures))
    if _kind(port) == "fillfloat32":
        formula = {key: _attribute(value) for key, value in port.data.items() if key != "kind"}
        # Seeded from the formula's parameters, so that cases which differ in the file differ here.
        seed = zlib.crc32(json.dumps(formula, sort_keys=True).encode())
        return tensor_spec(port.shape, port.dtype.strip(), seed=seed, scale=formula.get("scale"))
    raise ValueError(f"{name!r}: data of the kind {port.data.get('kind')!r} is unsupported")


def _values(values: Any, fixtures: Any) -> list[int | float | bool]:
    if isinstance(values, dict):
        reference = str(values.get("$ref"))
        if not isinstance(fixtures, dict) or reference.removeprefix(_FIXTURES) not in fixtures:
            raise ValueError(f"{reference!r} names none of the file's fixtureArrays")
        values = fixtures[reference.removeprefix(_FIXTURES)]
    return msgspec.convert(values, list[int | float | bool], strict=False)


def _expected(outputs: list[str | None], case: _CaseEntry, fixtures: Any) -> Iterator[Expected]:
    for position, name in enumerate(outputs):
        if name is not None and _kind(port := case.outputs[name]) == "values":
            spec = _tensor(name, port, fixtures)
            values = " ".join(map(repr, spec.values or ()))
            yield Expected(position, spec.shape, values, port.tolerance, EXPECTED_RELATIVE)


def _metric_bytes(case: _CaseEntry) -> int | None:
    formula = next((metric.value for metric in case.bench.metrics if _is_bandwidth(metric)), None)
    if formula is None:
        return None
    shapes = {name: port.shape for name, port in (case.outputs | case.inputs).items()}
    nbytes = round(evaluate_metric(str(formula), shapes, case.attrs))
    if not 0 <= nbytes < 2**63:
        raise ValueError(f"its bandwidth metric comes to {nbytes} bytes")
    return nbytes


def _is_bandwidth(metric: _Metric) -> bool:
    return metric.type.strip().lower() == "bandwidth"


def _unsupported(entry: dict[str, Any], case: _CaseEntry) -> Iterator[str]:
    yield from set(entry) - _CASE_FIELDS
    yield from (f"bench.{key}" for key in entry.get("bench", {}) if key not in _Bench.__struct_fields__)
    yield from (f"metric {metric.type}" for metric in case.bench.metrics if not _is_bandwidth(metric))
    for side in ("inputs", "outputs"):
        for port in entry.get(side, {}).values():
            yield from (f"{side}.*.{key}" for key in port if key not in _PORT_FIELDS)
