"""This module reads the nodes of an .onnx file as cases.

It infers their shapes, so nothing large is run and no external weights are read.
"""

import logging
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.readers.onnx_suite import NotACase, node_arguments, spelled_out
from opgauge.cases.sources import source_of
from opgauge.records.arguments import DTYPES, TensorSpec
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError, missing_extra

try:
    import numpy
    import onnx
    import onnx.inliner
    import onnx.reference
except ModuleNotFoundError:
    raise OpgaugeError(missing_extra("tracing an .onnx file", "onnx")) from None

log = logging.getLogger(__name__)

# A constant this small may be a shape, an axis or a scale, so its values are worked out and kept.
MAX_FOLDED_ELEMENTS = 16


def read_onnx_model(path: Path, name: str, *, batch: int, length: int) -> list[Case]:
    """An input's first size, if it is open, becomes `batch`, and any other open size `length`."""
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, load_external_data=False))
    except Exception as error:
        raise OpgaugeError(f"{path}: not an ONNX model: {error}") from None
    graph, collector, left_out = _Graph(model, batch, length), CaseCollector(), Counter[str]()
    for node in model.graph.node:
        try:
            if (args := graph.visit(node)) is not None:
                collector.add(Row(f"node {node.name}", f"ai.onnx.{node.op_type}", args, name, 1), source_of(path))
        except NotACase as reason:
            left_out[f"{node.op_type} for {reason}"] += 1
    if left_out:
        log.warning("%s: left out %s", path, ", ".join(f"{count} {why}" for why, count in left_out.most_common()))
    return collector.cases()


class _Graph:
    """A walk through an ONNX graph. It knows the type of each value so far, and the contents of small constants."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        self._opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
        self._types = {port.name: port.type for port in (*model.graph.value_info, *model.graph.input)}
        self._values: dict[str, Any] = {}
        sizes: dict[str, int] = {}
        for port in model.graph.input:
            for position, dim in enumerate(port.type.tensor_type.shape.dim):
                if not dim.HasField("dim_value") or dim.dim_value < 0:
                    usual = length if position else batch
                    dim.dim_value = sizes.setdefault(dim.dim_param, usual) if dim.dim_param else usual
        for tensor in model.graph.initializer:
            self._types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if math.prod(tensor.dims) <= MAX_FOLDED_ELEMENTS and tensor.data_location != onnx.TensorProto.EXTERNAL:
                self._values[tensor.name] = onnx.numpy_helper.to_array(tensor)

    def visit(self, node: Any) -> str | None:
        """The node's argument text, or None if it only computes a constant, which a runtime would fold."""
        if node.domain not in ("", "ai.onnx"):
            raise NotACase("another domain")
        names = [name for name in node.input if name]
        self._infer(node, names)
        tensors = [self._spec(name) if name else None for name in node.input]
        if node.op_type in ("Shape", "Size") or all(name in self._values for name in names):
            self._fold(node, names)
            return None
        return str(node_arguments(node, tensors, self._opset))

    def _infer(self, node: Any, names: list[str]) -> None:
        data = {name: onnx.numpy_helper.from_array(self._values[name]) for name in names if name in self._values}
        # A node that cannot be inferred leaves unknown shapes, and those are reported.
        with suppress(Exception):
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            types, opsets = {name: self._types[name] for name in names}, [onnx.helper.make_opsetid("", self._opset)]
            self._types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)

    def _fold(self, node: Any, names: list[str]) -> None:
        if any(math.prod(self._spec(name).shape) > MAX_FOLDED_ELEMENTS for name in node.output):
            return
        inputs = {
            name: self._values[name] if name in self._values else numpy.broadcast_to(0, self._spec(name).shape)
            for name in names
        }
        with suppress(Exception):
            outputs = onnx.reference.ReferenceEvaluator(node, opsets={"": self._opset}).run(None, inputs)
            self._values |= dict(zip(node.output, map(numpy.asarray, outputs), strict=True))

    def _spec(self, name: str) -> TensorSpec:
        kind = self._types[name].tensor_type if name in self._types else None
        if kind is None or not kind.HasField("shape") or not all(dim.HasField("dim_value") for dim in kind.shape.dim):
            raise NotACase("an unknown shape")
        dtype = DTYPES.get(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name) if kind.elem_type else None
        if dtype is None:
            raise NotACase("a dtype that PyTorch lacks")
        if name in self._values:
            return spelled_out(self._values[name])
        return TensorSpec(tuple(dim.dim_value for dim in kind.shape.dim), dtype)
