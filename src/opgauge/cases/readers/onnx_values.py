"""The values that flow through an ONNX graph. Their contents are worked out only when a shape or a case needs them.

Most models need no more than their shape arithmetic. One that predicts a length, as a speech model does, is run as far
as that prediction, one node at a time.
"""

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

# On made-up inputs, a loop that waits for an end token may never end.
MOST_SECONDS = 30

_ORDER = itertools.count()
_FATAL_ONLY = 4


class Unknown(Exception):
    """This is raised, with the cause, for contents that cannot be worked out."""


class Refused(Unknown):
    """This is raised if ONNX Runtime has the node's operator, and says that these inputs are invalid."""


@dataclass(eq=False)
class Value:
    """A tensor or a sequence in a graph. Its `source` is a step, or a function that gives an input or a weight."""

    type: onnx.TypeProto = field(default_factory=onnx.TypeProto)
    source: "Step | Callable[[], Any] | None" = None
    # Whether it is the same for all inputs of these sizes, and whether it may change with the sizes.
    is_constant: bool = False
    follows_sizes: bool = False
    known: Any = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        dims = self.type.tensor_type.shape.dim
        is_known = self.type.tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims)
        return tuple(dim.dim_value for dim in dims) if is_known and all(dim.dim_value >= 0 for dim in dims) else None

    @property
    def elements(self) -> float:
        return math.inf if self.shape is None else math.prod(self.shape)

    def contents(self) -> Any:
        if isinstance(self.source, Step):
            _run_up_to(self.source)
        elif self.source is not None:
            try:
                self.hold(self.source())
            except Exception as error:  # Reading a weight fails in many ways.
                raise Unknown(str(error)) from None
        if self.known is None:
            raise Unknown("an input has no value")
        return self.known

    def hold(self, contents: Any) -> None:
        """Letting go of the source frees the earlier values that nothing else needs."""
        self.known, self.source = contents, None
        if isinstance(contents, numpy.ndarray):
            self.type = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(contents.dtype), contents.shape)
        elif contents and isinstance(contents, list) and isinstance(contents[0], numpy.ndarray):
            element = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(contents[0].dtype), None)
            self.type = helper.make_sequence_type_proto(element)


class Step:
    """A node together with its inputs and outputs, which can be run as a model of its own."""

    def __init__(self, node: onnx.NodeProto, inputs: Mapping[str, Value], opsets: Sequence[Any]) -> None:
        self.node, self.inputs, self.order = node, dict(inputs), next(_ORDER)
        self.outputs = {name: Value(source=self) for name in node.output if name}
        self.failure: str | None = None
        self._opsets = opsets

    def run(self) -> None:
        if self.failure is not None:
            raise Unknown(self.failure)
        try:
            results = self.results({name: value.contents() for name, value in self.inputs.items()})
        except Unknown as error:
            self.failure = str(error)
            raise Unknown(self.failure) from None
        for value, contents in zip(self.outputs.values(), results, strict=True):
            value.hold(contents)
        self.inputs, self.outputs = {}, {}

    def results(self, feeds: Mapping[str, Any]) -> list[Any]:
        model = self._model({})
        options = onnxruntime.RunOptions()
        timer = threading.Timer(MOST_SECONDS, setattr, (options, "terminate", True))
        timer.daemon = True
        timer.start()
        try:
            return list(_session(model).run(None, feeds, options))
        except Exception as error:  # Its errors share no narrower base.
            if options.terminate:
                raise Unknown(f"{self.node.op_type} {self.node.name!r} ran for over {MOST_SECONDS} s") from None
            if "INVALID_ARGUMENT" in str(error):
                raise Refused(_cause(self.node, error)) from None
            if "while running" in str(error):
                raise Unknown(_cause(self.node, error)) from None
            return _by_reference(model, feeds, error)
        finally:
            timer.cancel()

    def inferred_by_runtime(self, constants: Mapping[str, Any]) -> list[onnx.TypeProto]:
        """Only ONNX Runtime can infer the outputs of its own operators, and it does so when it loads a model."""
        try:
            ports = _session(self._model(constants)).get_outputs()
        except Exception as error:
            raise Unknown(_cause(self.node, error)) from None
        kinds = (getattr(onnx.TensorProto, port.type.removeprefix("tensor(")[:-1].upper(), 0) for port in ports)
        # It gives no sizes both for a scalar and for an unknown rank.
        return [
            helper.make_tensor_type_proto(kind, port.shape or None) for kind, port in zip(kinds, ports, strict=True)
        ]

    def _model(self, constants: Mapping[str, Any]) -> onnx.ModelProto:
        inputs = [
            helper.make_value_info(name, each.type) for name, each in self.inputs.items() if name not in constants
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
        version = max(helper.find_min_ir_version_for(self._opsets, ignore_unknown=True), 4)
        graph = helper.make_graph([self.node], "step", inputs, outputs, tensors)
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=version)


def _run_up_to(last: Step) -> None:
    """Runs a step after those that it needs. A graph may be too deep to do that by recursion."""
    needed, unseen = {last}, [last]
    while unseen:
        earlier = {each.source for each in unseen.pop().inputs.values() if isinstance(each.source, Step)} - needed
        needed |= earlier
        unseen += earlier
    for step in sorted(needed, key=lambda each: each.order):
        step.run()


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A pool of threads takes longer to start than most nodes take to run.
    options.intra_op_num_threads = 1
    # A shape may follow from random numbers, and a model should always give the same cases.
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _by_reference(model: onnx.ModelProto, feeds: Mapping[str, Any], refusal: Exception) -> list[Any]:
    """ONNX Runtime lacks some dtypes, and the oldest and the newest opsets."""
    try:
        results = ReferenceEvaluator(model).run(None, dict(feeds))
    except Exception:
        raise Unknown(_cause(model.graph.node[0], refusal)) from None
    return [each if isinstance(each, list) else numpy.asarray(each) for each in results]


def _cause(node: onnx.NodeProto, error: Exception) -> str:
    return f"{node.op_type} {node.name!r}: {str(error).rpartition('Status Message: ')[2].strip()}"
