"""This module walks through an ONNX graph, and finds each node's arguments from the shapes of those before it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from opgauge.cases.readers.onnx_inputs import ModelInputs
from opgauge.cases.readers.onnx_schemas import constrained_inputs, find_schema, is_contrib
from opgauge.cases.readers.onnx_suite import MAX_SPELLED_OUT, NotACase, node_arguments, spelled_out
from opgauge.cases.readers.onnx_values import Refused, Step, Unknown, Value
from opgauge.records.arguments import CONTRIB, DTYPES, STANDARD, TensorSpec

# A constant this small may be a shape, an axis or a scale, so its values are worked out and kept.
MAX_FOLDED_ELEMENTS = 16

# The reason for leaving out a node that only follows one at fault.
UNKNOWN_SHAPE = "an unknown shape"
# The reason for leaving out a node that refuses its inputs.
MISFIT = "inputs that do not fit"

_PREFIXES = {"": STANDARD, "ai.onnx": STANDARD, "com.microsoft": CONTRIB}
# ONNX Runtime had this operator before the opset that made it standard, and its optimiser puts it in older models.
_EARLY_IN_THE_RUNTIME = {f"{STANDARD}LayerNormalization": 17}
# These inputs cannot hold just any integers, but they are data, and the judge draws valid ones.
_DRAWN = re.compile(r"\w*(indices|_ids|mask\w*)|labels|target|[BCI]")
_INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)


@dataclass(frozen=True)
class Visit:
    """What became of a node that does work: it has `args`, or else a `reason` why it is no case."""

    node: onnx.NodeProto
    # It stands for the nodes of its subgraphs too.
    nodes: int
    # The elements of the weights that it computes with.
    weights: int
    op: str = ""
    args: str = ""
    reason: str = ""


class GraphWalk:
    """A walk through a model in the order in which it would run. `failure` is the first cause of an unknown shape."""

    def __init__(self, model: onnx.ModelProto, folder: Path, inputs: ModelInputs) -> None:
        self.visits: list[Visit] = []
        self.failure: str | None = None
        self._folder, self._inputs = folder, inputs
        self._opsets = [each for each in model.opset_import if each.domain in _PREFIXES]
        self._opset = next((each.version for each in self._opsets if _PREFIXES[each.domain] == STANDARD), 1)
        # The types of a contrib operator's outputs, by its case. Most of a model's layers are alike.
        self._contrib_types: dict[tuple[str, str, tuple[str, ...]], list[onnx.TypeProto]] = {}
        self._walk(model.graph, inputs.values, needs_outputs=False)

    def _walk(self, graph: onnx.GraphProto, outer: Mapping[str, Value], *, needs_outputs: bool = True) -> list[Value]:
        scope = {**outer, **{tensor.name: self._constant(tensor) for tensor in graph.initializer}}
        declared = {port.name: port.type for port in (*graph.value_info, *graph.output)}
        uses = Counter(name for node in graph.node for name in _names_used(node))
        uses.update(port.name for port in graph.output if needs_outputs)
        for node in graph.node:
            inputs = {name: scope.get(name, Value()) for name in _names_used(node)}
            outputs = self._outputs(node, inputs, is_used=any(uses[name] for name in node.output))
            for name, value in outputs.items():
                if value.shape is None and value.known is None and name in declared:
                    value.type = self._inputs.resolved(declared[name])
            scope |= outputs
            # A value is dropped after its last use, so that a model that has to be run fits in memory.
            uses.subtract(inputs.keys())
            for name in [name for name in (*inputs, *outputs) if not uses[name]]:
                scope.pop(name, None)
        return [scope.get(port.name, Value()) for port in graph.output]

    def _constant(self, tensor: TensorProto) -> Value:
        kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return Value(kind, partial(numpy_helper.to_array, tensor, str(self._folder)), is_constant=True)

    def _outputs(self, node: onnx.NodeProto, inputs: dict[str, Value], *, is_used: bool) -> dict[str, Value]:
        standard = node.op_type if _PREFIXES.get(node.domain) == STANDARD else None
        attributes = {each.name: each for each in node.attribute}
        if standard == "Constant" and "value" in attributes:
            return dict.fromkeys(node.output, self._constant(attributes["value"].t))
        if standard == "If" and {"then_branch", "else_branch"} <= attributes.keys() and len(node.input) == 1:
            with suppress(Unknown):
                branch = attributes["then_branch" if inputs[node.input[0]].contents().all() else "else_branch"]
                return dict(zip(node.output, self._walk(branch.g, inputs), strict=False))
        if standard in ("Shape", "Size") and [each.shape is not None for each in inputs.values()] == [True]:
            return dict.fromkeys(node.output, _measured(node, *inputs.values()))
        if node.op_type == "GroupQueryAttention" and (head_size := _head_size(node, inputs)):
            for name in node.input[3:5]:
                self._inputs.set_head_size(name, head_size)
        step = Step(node, inputs, self._opsets)
        outputs = dict(step.outputs)
        if (visit := self._visit(step, is_used=is_used)) is not None:
            self.visits.append(visit)
        return outputs

    def _visit(self, step: Step, *, is_used: bool) -> Visit | None:
        """Gives the step's outputs their types. Returns None if it only computes a constant, which a runtime folds."""
        node, inputs, outputs = step.node, step.inputs, list(step.outputs.values())
        # A look-up reads only a few rows of its table.
        weights = (
            () if "Gather" in node.op_type else (each for each in inputs.values() if each.is_constant and each.shape)
        )
        visit = partial(Visit, node, _node_count(node), int(sum(each.elements for each in weights)))
        op = _PREFIXES.get(node.domain, "") + node.op_type
        opset = max(self._opset, _EARLY_IN_THE_RUNTIME.get(op, 1))
        if node.domain not in _PREFIXES or (schema := find_schema(op, opset)) is None:
            self.failure = self.failure or _not_known(node, opset)
            return visit(reason="an unknown operator" if node.domain in _PREFIXES else "another domain")
        folded = _folded(inputs)
        try:
            given = folded | self._descriptive(step, schema)
            args = str(
                node_arguments(
                    node, [_spec(inputs[each], given.get(each)) if each else None for each in node.input], schema
                )
            )
        except NotACase as reason:
            given, args, visit = folded, "", partial(visit, reason=str(reason))
        follows_sizes = any(each.follows_sizes for each in inputs.values())
        is_constant = folded.keys() == inputs.keys() and not node.op_type.startswith("Random")
        if not self._find_types(step, schema, given, args, is_used=is_used or is_constant):
            return visit(reason=MISFIT)
        for value in outputs:
            value.is_constant, value.follows_sizes = is_constant, follows_sizes
        # A large tensor that follows the input's sizes, such as a mask, is made again in every run.
        if is_constant and (not follows_sizes or all(each.elements <= MAX_FOLDED_ELEMENTS for each in outputs)):
            return None
        return visit(op=op, args=args)

    def _descriptive(self, step: Step, schema: onnx.defs.OpSchema) -> dict[str, Any]:
        """Returns the contents of the inputs that describe the call, such as a shape, even if those come from data."""
        wanted = {name for name in constrained_inputs(schema) if not _DRAWN.fullmatch(name)}
        names = (
            name for name, formal in zip(step.node.input, schema.inputs, strict=False) if name and formal.name in wanted
        )
        try:
            return {
                name: step.inputs[name].contents() for name in names if step.inputs[name].elements <= MAX_SPELLED_OUT
            }
        except Unknown as error:
            self.failure = self.failure or str(error)
            raise NotACase(UNKNOWN_SHAPE) from None

    def _find_types(
        self, step: Step, schema: onnx.defs.OpSchema, given: dict[str, Any], args: str, *, is_used: bool
    ) -> bool:
        """Infers the types of the outputs, or else runs the node. Returns False if it cannot take these inputs."""
        outputs, objection = list(step.outputs.values()), None
        if any(
            each.shape is None and each.known is None and each.type.HasField("tensor_type")
            for each in step.inputs.values()
        ):
            return True
        try:
            if is_contrib(schema):
                types = self._types_of_contrib(step, schema, given, args) if is_used else []
            else:
                types, objection = self._inferred(step, schema, given)
            for value, kind in zip(outputs, types, strict=False):
                value.type = kind
            for value in outputs if is_used or objection else ():
                if value.shape is None:
                    value.contents()
        except Unknown as error:
            self.failure = self.failure or objection or str(error)
            return objection is None and not isinstance(error, Refused)
        return True

    def _inferred(
        self, step: Step, schema: onnx.defs.OpSchema, given: dict[str, Any]
    ) -> tuple[list[onnx.TypeProto], str | None]:
        """Returns the types that ONNX infers, or else its objection."""
        types = {name: value.type for name, value in step.inputs.items()}
        data = {name: numpy_helper.from_array(array) for name, array in given.items()}
        try:
            found = shape_inference.infer_node_outputs(schema, step.node, types, data, opset_imports=self._opsets)
        except Exception as error:  # A malformed node raises more than InferenceError.
            return [], f"{step.node.op_type} {step.node.name!r}: {str(error).strip()}"
        return [found.get(name, onnx.TypeProto()) for name in step.outputs], None

    def _types_of_contrib(
        self, step: Step, schema: onnx.defs.OpSchema, given: dict[str, Any], args: str
    ) -> list[onnx.TypeProto]:
        key = step.node.op_type, args, tuple("" if not name else "used" for name in step.node.output)
        if not args or key not in self._contrib_types:
            found = [Value(kind) for kind in step.inferred_by_runtime(given)]
            # It infers the length of a cache as if the caller had allocated the longest one.
            has_cache = any(formal.name.startswith("present") for formal in schema.outputs[: len(step.node.output)])
            if has_cache or any(each.shape is None for each in found):
                feeds = {name: _stand_in(value) for name, value in step.inputs.items()}
                for value, contents in zip(found, step.results(feeds), strict=True):
                    value.hold(contents)
            self._contrib_types[key] = [each.type for each in found]
        return self._contrib_types[key]


def _not_known(node: onnx.NodeProto, opset: int) -> str:
    if node.domain == "com.microsoft.nchwc":
        return "it is optimised for one kind of CPU; have ONNX Runtime save it at the level ORT_ENABLE_EXTENDED instead"
    if _PREFIXES.get(node.domain) == STANDARD:
        return f"onnx {onnx.__version__} has no operator {node.op_type} at opset {opset}"
    return f"opgauge does not know the operator {node.domain}.{node.op_type}"


def _subgraph_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    return (each for attribute in node.attribute for each in attribute.g.node)


def _node_count(node: onnx.NodeProto) -> int:
    return 1 + sum(map(_node_count, _subgraph_nodes(node)))


def _names_used(node: onnx.NodeProto) -> list[str]:
    """A subgraph may use any value of the graphs around it."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)} | {
            name for each in graph.node for name in each.output
        }
        used = [*(name for each in graph.node for name in _names_used(each)), *(port.name for port in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _head_size(node: onnx.NodeProto, inputs: Mapping[str, Value]) -> int | None:
    """Returns the size of GroupQueryAttention's heads. If it has no keys, they and the values follow the queries."""
    counts, (query, key) = {each.name: each.i for each in node.attribute}, [*node.input, "", ""][:2]
    heads = counts.get("num_heads", 0) + (0 if key else 2 * counts.get("kv_num_heads", 0))
    shape = inputs[query].shape if query else None
    return shape[-1] // heads if shape and heads > 0 else None


def _measured(node: onnx.NodeProto, tensor: Value) -> Value:
    """Returns the output of Shape or Size, which need no contents."""
    limits, shape = {each.name: each.i for each in node.attribute}, tensor.shape or ()
    sizes = shape[limits.get("start") : limits.get("end")] if node.op_type == "Shape" else tensor.elements
    value = Value(is_constant=True, follows_sizes=tensor.follows_sizes or not tensor.is_constant)
    value.hold(numpy.array(sizes, numpy.int64))
    return value


def _folded(inputs: Mapping[str, Value]) -> dict[str, Any]:
    """Returns the contents of the small constants."""
    found = {}
    for name, value in inputs.items():
        if value.is_constant and value.elements <= MAX_FOLDED_ELEMENTS:
            with suppress(Unknown):
                found[name] = value.contents()
    return found


def _stand_in(value: Value) -> Any:
    """Only integers decide the shapes of a contrib operator's outputs, so the model need not be run for the rest."""
    kind = value.type.tensor_type.elem_type
    if kind in _INTEGERS or value.known is not None or value.shape is None:
        return value.contents()
    return numpy.ones(value.shape, helper.tensor_dtype_to_np_dtype(kind))


def _spec(value: Value, contents: Any) -> TensorSpec:
    if value.type.WhichOneof("value") not in (None, "tensor_type"):
        raise NotACase("sequences or optionals")
    if value.shape is None:
        raise NotACase(UNKNOWN_SHAPE)
    kind = value.type.tensor_type.elem_type
    dtype = DTYPES.get(helper.tensor_dtype_to_np_dtype(kind).name) if kind in helper.get_all_tensor_dtypes() else None
    if dtype is None:
        raise NotACase("a dtype that PyTorch lacks")
    return TensorSpec(value.shape, dtype) if contents is None else spelled_out(contents)
