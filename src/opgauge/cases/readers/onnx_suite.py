"""This module makes the `onnx` suite from the single-node tests of the installed onnx package."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from opgauge.cases.merging.rows import CaseMetadata, Row
from opgauge.records.argument_text import tensor_spec
from opgauge.records.arguments import DTYPES, OPSET, OUTPUT_COUNT, STANDARD, Arguments, TensorSpec
from opgauge.records.case import Expected
from opgauge.records.errors import OpgaugeError, missing_extra

log = logging.getLogger(__name__)

# A larger floating-point input is drawn, not spelled out. Nearly all of those are random in ONNX too.
MAX_SPELLED_OUT = 4096


class NotACase(Exception):
    """This is raised for an ONNX test or node that needs something that a case cannot hold."""


def read_onnx_suite() -> Iterator[Row]:
    left_out: Counter[str] = Counter()
    for test in node_tests():
        try:
            yield node_test_row(test)
        except NotACase as reason:
            left_out[str(reason)] += 1
    reasons = ", ".join(f"{count} for {reason}" for reason, count in left_out.most_common())
    log.warning("onnx: left out %d tests: %s", left_out.total(), reasons)


@cache
def node_tests() -> list[Any]:
    from unittest import mock

    try:
        import numpy
        from onnx.backend.test.case.node import collect_testcases
    except ModuleNotFoundError:
        raise OpgaugeError(missing_extra("the onnx suite", "onnx")) from None
    # Ids must not vary, but the tests draw from numpy's global generator, and one passes uninitialised memory.
    state = numpy.random.get_state()
    with warnings.catch_warnings(action="ignore"), mock.patch.object(numpy, "empty", numpy.zeros):
        numpy.random.seed(0)
        tests: list[Any] = collect_testcases()
    numpy.random.set_state(state)
    return [test for test in tests if len(test.model.graph.node) == 1 and "_expanded" not in test.name]


def node_test_row(test: Any) -> Row:
    from opgauge.cases.readers.onnx_schemas import find_schema

    (node,), graph = test.model.graph.node, test.model.graph
    if node.domain:
        raise NotACase("another domain")
    if any(attribute.HasField("g") for attribute in node.attribute):
        raise NotACase("a subgraph")
    if any(port.type.WhichOneof("value") != "tensor_type" for port in (*graph.input, *graph.output)):
        raise NotACase("sequences or optionals")
    inputs, outputs = (
        {port.name: _array(value) for port, value in zip(ports, values, strict=True)}
        for ports, values in zip((graph.input, graph.output), test.data_sets[0], strict=True)
    )
    tensors = [spelled_out(inputs[name]) if name else None for name in node.input]
    expected = tuple(
        Expected(position, outputs[name].shape, " ".join(map(repr, _values(outputs[name]))), test.atol, test.rtol)
        for position, name in enumerate(node.output)
        if name and all(tensor is None or tensor.values is not None for tensor in tensors)
    )
    if (schema := find_schema(STANDARD + node.op_type, test.model.opset_import[0].version)) is None:
        raise NotACase("an unknown operator")
    arguments = node_arguments(node, tensors, schema)
    return Row(
        test.name, f"ai.onnx.{node.op_type}", str(arguments), metadata=CaseMetadata(test.name, expected=expected)
    )


def node_arguments(node: Any, tensors: list[TensorSpec | None], schema: Any) -> Arguments:
    from opgauge.cases.readers.onnx_schemas import is_contrib

    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if not is_contrib(schema):
        attributes[OPSET] = schema.since_version
    count = max((position + 1 for position, name in enumerate(node.output) if name), default=1)
    if count > 1:
        attributes[OUTPUT_COUNT] = count
    return Arguments(list(tensors), attributes)


def _attribute(attribute: Any) -> Any:
    from onnx import AttributeProto, helper

    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.GRAPH:
            raise NotACase("a subgraph")
        case AttributeProto.TENSOR:
            return spelled_out(_array(value))
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [item.decode() for item in value]
    return value


def _array(value: Any) -> Any:
    import numpy
    from onnx import TensorProto, numpy_helper

    array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else numpy.asarray(value)
    if array.dtype.name not in DTYPES:
        raise NotACase("strings" if array.dtype.kind in "OUS" else "dtypes under a byte")
    return array


def spelled_out(array: Any) -> TensorSpec:
    dtype = DTYPES[array.dtype.name]
    is_drawn = dtype.is_float and array.size > MAX_SPELLED_OUT
    return tensor_spec(list(array.shape), dtype, values=None if is_drawn else _values(array))


def _values(array: Any) -> list[int | float]:
    if array.dtype.name == "float32":
        # The shortest digits that give the same float32 back.
        return [float(text) for text in array.ravel().astype(str)]
    values: list[int | float] = (
        array.astype(float if DTYPES[array.dtype.name].is_float else array.dtype).ravel().tolist()
    )
    return [int(value) if isinstance(value, bool) else value for value in values]
