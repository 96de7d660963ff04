"""This module converts one case of a bench.json or a test.json into our arguments and metadata."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from opgauge.cases.merging.rows import CaseMetadata
from opgauge.cases.readers.webgpu.first_reading import first_reading
from opgauge.cases.readers.webgpu.metric import stated_work
from opgauge.cases.readers.webgpu.ports import Ports, counted_outputs
from opgauge.cases.readers.webgpu.schema import CaseEntry, Port, unknown_fields
from opgauge.cases.readers.webgpu.tensors import FORMULA, listed_values, plain_value, port_tensor
from opgauge.records.argument_text import parse_arguments, tensor_spec
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.case import Expected, TunableSpace, merged_spaces

# This is ONNX's own default. Golden outputs only check the oracle, and are often written to few digits.
EXPECTED_RELATIVE = 1e-3
# A larger pattern is not spelled out as a golden output, since every job would carry it.
MOST_EXPECTED = 2**16


class CaseFile(Struct):
    """What all the cases of one file share."""

    ports: Ports
    fixtures: Any
    tunable_space: Any


class ConvertedCase(Struct):
    """An entry as argument text and metadata, with the names of its fields that were ignored."""

    args: str
    metadata: CaseMetadata
    unsupported: set[str]
    # Whether an input asked for a formula, and got seeded values instead.
    has_formula: bool


def convert_case(file: CaseFile, entry: dict[str, Any]) -> ConvertedCase:
    """Raises ValueError or msgspec.ValidationError, with the cause."""
    case = msgspec.convert(entry, CaseEntry, strict=False)
    unsupported = set(unknown_fields(entry, case))
    inputs, outputs = file.ports.arrange("inputs", list(case.inputs)), file.ports.arrange("outputs", list(case.outputs))
    tensors = [None if name is None else _input(name, case.inputs[name], file.fixtures) for name in inputs]
    keyword = {name: _keyword(name, value, case, file) for name, value in (case.args | case.attrs).items()}
    args = str(Arguments(tensors, keyword | counted_outputs(file.ports.op, outputs)))
    # What is too long or too deep must fail here, where it costs only this case.
    parse_arguments(args)
    is_fixed = all(tensor is None or tensor.is_fixed for tensor in tensors)
    metadata = CaseMetadata(
        name=case.name,
        preset=case.preset,
        primary=case.bench.primary,
        metric_bytes=stated_work(case, "bandwidth", keyword, unsupported),
        metric_flops=stated_work(case, "gflops", keyword, unsupported),
        expected=tuple(_expected(outputs, case, file.fixtures, unsupported)) if is_fixed else (),
        tunable_space=_tunable_space(case, file, unsupported),
        first_args=first_reading(file.ports.op, case, file.fixtures),
    )
    return ConvertedCase(args, metadata, unsupported, any(port.kind == FORMULA for port in case.inputs.values()))


def _input(name: str, port: Port, fixtures: Any) -> TensorSpec:
    try:
        return port_tensor(port, fixtures)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{name!r}: {error}") from None


def _keyword(name: str, value: Any, case: CaseEntry, file: CaseFile) -> Any:
    if isinstance(value, dict) and {"dtype", "shape", "values"} <= value.keys():
        return tensor_spec(value["shape"], value["dtype"], values=listed_values(value["values"], file.fixtures))
    if (file.ports.op, name) == ("ai.onnx.ConstantOfShape", "value") and case.outputs:
        # ONNX takes the output's dtype from this tensor, and a package takes it from its output.
        with suppress(msgspec.ValidationError):
            return tensor_spec([1], next(iter(case.outputs.values())).dtype, values=listed_values([value], None))
    return plain_value(value)


def _expected(outputs: list[str | None], case: CaseEntry, fixtures: Any, unsupported: set[str]) -> Iterator[Expected]:
    for position, name in enumerate(outputs):
        if name is None or (port := case.outputs[name]).data is None:
            continue
        try:
            spec = port_tensor(port, fixtures, MOST_EXPECTED)
        except (ValueError, msgspec.ValidationError) as error:
            unsupported.add(f"an expected output ({error})")
            continue
        if spec.values is not None:
            absolute = case.tolerance if port.tolerance is None else port.tolerance
            relative = max(case.rel_tolerance if port.rel_tolerance is None else port.rel_tolerance, EXPECTED_RELATIVE)
            yield Expected(position, spec.shape, " ".join(map(repr, spec.values)), absolute, relative)


def _tunable_space(case: CaseEntry, file: CaseFile, unsupported: set[str]) -> TunableSpace:
    """The case's own values for a tunable replace the file's. A value that the case pins is tried too."""
    scalars = dict[str, tuple[int | float | bool | str, ...]]
    try:
        shared, own, pinned = (
            msgspec.convert(each or {}, scalars)
            for each in (file.tunable_space, case.tunable_space, {name: [v] for name, v in case.tunables.items()})
        )
    except msgspec.ValidationError:
        unsupported.add("a tunableSpace that does not map names to lists of values")
        return ()
    space = merged_spaces(tuple((shared | own).items()), tuple(pinned.items()))
    return tuple((name, tuple(v if type(v) is bool else plain_value(v) for v in values)) for name, values in space)
