"""Hugging Face's bench.json, as a clean file or as its page copied from a browser."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from opgauge.cases.located_json import LocatedObject, decode_located
from opgauge.cases.metric import evaluate_metric
from opgauge.cases.rows import Benchmark, Row
from opgauge.model.argument_text import tensor_spec
from opgauge.model.arguments import Arguments, TensorSpec
from opgauge.model.errors import CaseFileError

log = logging.getLogger(__name__)

_OBJECT_START = re.compile(r'\{\s*"')
_CASES_KEY = re.compile(r'"cases"\s*:', re.IGNORECASE)
# Kernels take inputs by position, and a JSON object's keys may be saved in any order.
_INPUT_ORDER = {"ai.onnx.Scan": ["initial_state", "scan_input"]}


class _Port(Struct):
    dtype: str
    shape: list[int]
    dist: str = "normal"
    seed: int | None = None
    scale: float | None = None


class _Metric(Struct):
    type: str
    value: str | float


class _Bench(Struct):
    primary: bool = False
    metrics: list[_Metric] = []


class _Case(Struct):
    inputs: dict[str, _Port]
    name: str | None = None
    outputs: dict[str, _Port] = {}
    preset: str | None = None
    attrs: dict[str, Any] = {}
    bench: _Bench = msgspec.field(default_factory=_Bench)


def is_bench(text: str) -> bool:
    return _CASES_KEY.search(text) is not None


def read_bench(text: str, path: Path) -> Iterator[Row]:
    start = _OBJECT_START.search(text)
    try:
        document, end = decode_located(text, start.start() if start else 0)
    except json.JSONDecodeError as error:
        raise CaseFileError(f"not valid JSON: {error.msg}", place=f"line {error.lineno}") from None
    except (RecursionError, ValueError):
        raise CaseFileError("the JSON is nested too deeply, or holds an endless number") from None
    if more := _CASES_KEY.search(text, end):
        line = text.count("\n", 0, more.start()) + 1
        raise CaseFileError("a second list of cases: keep one in each file", place=f"line {line}")
    if not isinstance(document, LocatedObject) or not isinstance(document.get("cases"), list):
        raise CaseFileError("expected an object with a list named `cases`", place="line 1")

    op = _operator(document, path)
    unsupported = set(document) - {"op", "cases"}
    for entry in document["cases"]:
        place = f"line {entry.line if isinstance(entry, LocatedObject) else document.line}"
        try:
            case = msgspec.convert(entry, _Case, strict=False)
            case.attrs = {name: _attribute(value) for name, value in case.attrs.items()}
            yield Row(place, op, str(_arguments(op, case)), benchmark=_benchmark(case))
        except (ValueError, msgspec.ValidationError) as error:
            name = entry.get("name") if isinstance(entry, dict) else None
            raise CaseFileError(f"case {name!r}: {error}" if name else str(error), place=place) from None
        unsupported.update(_unsupported(entry, case))
    if unsupported:
        log.warning("%s: ignored as unsupported: %s", path, ", ".join(sorted(unsupported)))


def _operator(document: LocatedObject, path: Path) -> str:
    if "op" in document:
        return str(document["op"])
    stem = re.sub(r"[._-]?bench$", "", path.stem, flags=re.IGNORECASE)
    for name in (stem, *(folder.name for folder in path.absolute().parents)):
        if name.startswith(("ai.onnx.", "com.microsoft.")):
            return name
    cause = "no `op`, and neither the file nor its folder is named for an operator, such as ai.onnx.Scan"
    raise CaseFileError(cause, place=f"line {document.line}")


def _arguments(op: str, case: _Case) -> Arguments:
    order = _INPUT_ORDER.get(op)
    names = list(case.inputs)
    if order:
        if sorted(map(str.lower, names)) != sorted(order):
            raise ValueError(f"{op} takes the inputs {order}, not {names}")
        names.sort(key=lambda name: order.index(name.lower()))
    return Arguments([_tensor(name, case.inputs[name]) for name in names], case.attrs)


def _attribute(value: Any) -> Any:
    """JSON has one kind of number and ONNX no booleans, so 1, 1.0, "1" and true are one value."""
    if isinstance(value, list):
        return [_attribute(item) for item in value]
    if isinstance(value, str):
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value.strip(), int | float | bool, strict=False)
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


def _tensor(name: str, port: _Port) -> TensorSpec:
    if port.dist.strip().lower() != "normal":
        raise ValueError(f"input {name!r}: the distribution {port.dist!r} is unsupported; only 'normal' is")
    return tensor_spec(port.shape, port.dtype, seed=port.seed, scale=port.scale)


def _benchmark(case: _Case) -> Benchmark:
    shapes = {name: port.shape for name, port in (case.outputs | case.inputs).items()}
    formula = next((metric.value for metric in case.bench.metrics if metric.type.lower() == "bandwidth"), None)
    nbytes = None if formula is None else round(evaluate_metric(str(formula), shapes, case.attrs))
    if nbytes is not None and not 0 <= nbytes < 2**63:
        raise ValueError(f"its bandwidth metric comes to {nbytes} bytes")
    return Benchmark(case.name, case.preset, case.bench.primary, nbytes)


def _unsupported(entry: dict[str, Any], case: _Case) -> Iterator[str]:
    yield from set(entry) - set(_Case.__struct_fields__)
    yield from (f"bench.{key}" for key in entry.get("bench", {}) if key not in _Bench.__struct_fields__)
    yield from (f"metric {metric.type}" for metric in case.bench.metrics if metric.type.lower() != "bandwidth")
    for side in ("inputs", "outputs"):
        for port in entry.get(side, {}).values():
            yield from (f"{side}.*.{key}" for key in port if key not in _Port.__struct_fields__)
