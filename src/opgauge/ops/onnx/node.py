"""This module turns a case into an ONNX model of one node, which ONNX's reference and ONNX Runtime can run."""

from collections.abc import Iterator
from typing import Any

import numpy
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from opgauge.cases.readers.onnx_schemas import find_schema, is_contrib
from opgauge.ops.onnx.arrays import numpy_dtype
from opgauge.records.arguments import CONTRIB, DTYPES, OPSET, OUTPUT_COUNT, Arguments, Dtype, TensorSpec
from opgauge.records.errors import Unjudgeable

_Kind = defs.OpSchema.AttrType
_Option = defs.OpSchema.FormalParameterOption
MAX_OUTPUTS = 4096
# Since this opset, new versions of an operator have mostly just added dtypes and options.
OLDEST_ALIKE_OPSET = 13
# ONNX Runtime promises nothing for a model of an older opset.
OLDEST_RUNTIME_OPSET = 7
# The standard opset that a model of a contrib operator imports.
CONTRIB_OPSET = 17
# These outputs are statistics for training, which no runtime computes. They keep their places, and may be None.
_UNUSED_OUTPUTS = {f"{CONTRIB}Skip{kind}LayerNormalization": (1, 2) for kind in ("", "Simplified")}


class Node:
    """A node is one call of an ONNX operator, checked against the operator's schema.

    Creating one raises Unjudgeable if the case is not a valid call.
    """

    def __init__(self, op: str, arguments: Arguments) -> None:
        keyword, op_type = dict(arguments.keyword), op.rpartition(".")[2]
        self._is_pinned = OPSET in keyword
        if (schema := find_schema(op, keyword.pop(OPSET, None))) is None:
            if op.startswith(CONTRIB):
                raise Unjudgeable(f"ONNX Runtime has no contrib operator {op_type}")
            raise Unjudgeable(f"onnx {onnx.__version__} has no standard operator {op_type} at this opset")
        self.schema, self.op_type, self.is_contrib = schema, op_type, is_contrib(schema)
        # Its name in the tables of oracles, rules and costs.
        self.key = CONTRIB + op_type if self.is_contrib else op_type
        self.inputs: list[TensorSpec | None] = arguments.positional
        if not all(spec is None or isinstance(spec, TensorSpec) for spec in self.inputs):
            raise Unjudgeable("an ONNX operator's positional arguments must be tensors or None")
        self.output_count = keyword.pop(OUTPUT_COUNT, keyword.get("num_outputs", max(self.schema.min_output, 1)))
        if not (isinstance(self.output_count, int) and 1 <= self.output_count <= MAX_OUTPUTS):
            raise Unjudgeable(f"the number of outputs must be from 1 to {MAX_OUTPUTS}")
        self.attributes = {name: self._typed(name, value) for name, value in keyword.items()}
        unused = _UNUSED_OUTPUTS.get(self.key, ())
        self.output_names = ["" if i in unused else f"output{i}" for i in range(self.output_count)]
        self.output_dtypes = self._bind_dtypes() if self.is_contrib else self._infer_dtypes()
        self._check_kernel_shape()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the inputs. A variadic input gets one for each of its members, as in `inputs[1]`."""
        names = [formal.name for formal in self.schema.inputs]
        if names and self.schema.inputs[-1].option == _Option.Variadic:
            return (*names[:-1], *(f"{names[-1]}[{i}]" for i in range(len(self.inputs) - len(names) + 1)))
        return tuple(names)

    @property
    def defaults(self) -> dict[str, Any]:
        optional = {formal.name: None for formal in self.schema.inputs if formal.option == _Option.Optional}
        attributes = {
            name: helper.get_attribute_value(each.default_value) if each.default_value.name else None
            for name, each in self.schema.attributes.items()
        }
        return optional | {
            name: value.decode() if type(value) is bytes else value for name, value in attributes.items()
        }

    def models(self) -> Iterator[Any]:
        """Yields the model in its own opset and, unless the case names one, in older ones that a runtime may know."""
        if self.op_type.endswith(("GRU", "LSTM")) and self.inputs[0] and not self.inputs[0].numel:
            raise NotImplementedError("ONNX Runtime aborts the process on an empty input to a recurrent layer")
        if self.schema.since_version < OLDEST_RUNTIME_OPSET and not self.is_contrib:
            later = defs.get_schema(self.op_type, OLDEST_RUNTIME_OPSET)
            yield from [self.model(OLDEST_RUNTIME_OPSET)] if later.since_version == self.schema.since_version else []
        yield self.model()
        if not (self._is_pinned or self.is_contrib):
            history = (
                each for each in defs.get_all_schemas_with_history() if each.name == self.op_type and not each.domain
            )
            older = {each.since_version for each in history} & set(range(OLDEST_ALIKE_OPSET, self.schema.since_version))
            yield from map(self.model, sorted(older, reverse=True))

    def model(self, opset: int | None = None, dtypes: list[Any] | None = None, **changes: Any) -> Any:
        """Builds the model, optionally in another opset, or with other dtypes and attributes. None removes one."""
        names = ["" if spec is None else f"input{i}" for i, spec in enumerate(self.inputs)]
        node = helper.make_node(self.op_type, names, self.output_names, domain=self.schema.domain)
        for name, value in (self.attributes | changes).items():
            if value is None and name in changes:
                continue
            if isinstance(value, TensorSpec):
                value = numpy_helper.from_array(
                    numpy.array(value.values, numpy_dtype(value.dtype)).reshape(value.shape)
                )
            kind: Any = self.schema.attributes[name].type
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind.value))
        inputs = [
            _port(names[i], dtypes[i] if dtypes else numpy_dtype(spec.dtype), spec.shape)
            for i, spec in enumerate(self.inputs)
            if spec is not None
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.output_names if name]
        graph = helper.make_graph([node], "case", inputs, outputs)
        if not self.is_contrib:
            return _model(graph, opset or self.schema.since_version)
        model = _model(graph, CONTRIB_OPSET)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def _typed(self, name: str, value: Any) -> Any:
        if name not in self.schema.attributes:
            raise Unjudgeable(f"{self.op_type} has no attribute `{name}`; it has {sorted(self.schema.attributes)}")
        kind = self.schema.attributes[name].type
        # ONNX keeps a float attribute in float32, and every party should see that same number.
        if kind == _Kind.FLOAT and isinstance(value, int | float):
            return float(numpy.float32(value))
        if kind == _Kind.FLOATS and isinstance(value, list):
            return [float(numpy.float32(item)) for item in value]
        return value

    def _check_kernel_shape(self) -> None:
        """A convolution may repeat its weights' size in an attribute, and ONNX's checker does not compare the two."""
        inputs = dict(zip(map(str.upper, self.parameters), self.inputs, strict=False))
        weights, stated = inputs.get("W"), self.attributes.get("kernel_shape")
        if weights and stated and tuple(stated) != weights.shape[2:]:
            raise Unjudgeable(f"not a valid call of {self.op_type}: `kernel_shape` does not match the weights")

    def _bind_dtypes(self) -> list[Dtype | None]:
        """Does for a contrib operator what `_infer_dtypes` does, from the type variables of its schema."""
        schema, bound = self.schema, dict[str, Dtype]()
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        required = [name for name, each in schema.attributes.items() if each.required]
        faults = [f"it needs `{name}`" for name in required if name not in self.attributes]
        if len(self.inputs) > schema.max_input or self.output_count > len(schema.outputs):
            faults.append("it has too many inputs or outputs")
        for formal, spec in zip(schema.inputs, [*self.inputs, *[None] * len(schema.inputs)], strict=False):
            if spec is None:
                faults += [] if formal.option == _Option.Optional else [f"it needs `{formal.name}`"]
            elif bound.setdefault(formal.type_str, spec.dtype) is not spec.dtype or (
                _type_text(spec.dtype) not in allowed.get(formal.type_str, [formal.type_str])
            ):
                faults.append(f"`{formal.name}` cannot be {spec.dtype.torch_name} here")
        try:
            self.model()
        except (TypeError, ValueError, KeyError) as error:
            faults.append(str(error))
        if faults:
            raise Unjudgeable(f"not a valid call of {self.op_type}: {faults[0]}")
        kinds = [formal.type_str for formal in schema.outputs[: self.output_count]]
        if self.op_type == "QGemm":
            return [bound.get("TYZ", Dtype.f32)]
        # An output whose type no input shares is a statistic, bytes with no zero point, or a cache that is new.
        return [bound.get(kind) or {"U": Dtype.f32, "T2": Dtype.u8}.get(kind) for kind in kinds]

    def _infer_dtypes(self) -> list[Dtype | None]:
        """Validates the node and returns its outputs' dtypes, with None for any that ONNX cannot work out."""
        try:
            model = self.model()
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = model.ir_version, {"": self.schema.since_version}
            if not self.schema.deprecated:
                onnx.checker.check_node(model.graph.node[0], context)
            outputs = shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
        except (onnx.checker.ValidationError, shape_inference.InferenceError, TypeError, ValueError) as error:
            raise Unjudgeable(f"not a valid call of {self.op_type}: {str(error).strip()}") from None
        if any(output.type.WhichOneof("value") not in (None, "tensor_type") for output in outputs):
            raise Unjudgeable(f"{self.op_type} returns a sequence or an optional, which a case cannot hold")
        kinds = [output.type.tensor_type.elem_type for output in outputs]
        names = [helper.tensor_dtype_to_np_dtype(kind).name if kind else None for kind in kinds]
        if unknown := [name for name in names if name and name not in DTYPES]:
            raise Unjudgeable(f"PyTorch has no dtype for an output of {unknown[0]}")
        return [DTYPES[name] if name else None for name in names]


def scan_model(arguments: Arguments) -> Any:
    """Builds a standard Scan that computes Hugging Face's prefix sum. To reverse it, both directions must be set."""
    state, rows, *rest = arguments.positional
    if rows.shape[0] == 0:
        raise NotImplementedError("ONNX Runtime's Scan needs at least one step")
    direction, dtype = [int(bool(arguments.keyword.get("reverse", any(rest))))], numpy_dtype(rows.dtype)
    steps = [helper.make_node("Add", ["sum", "row"], ["next"]), helper.make_node("Identity", ["next"], ["seen"])]
    sum_in, row, sum_out, seen = (_port(name, dtype, state.shape) for name in ("sum", "row", "next", "seen"))
    node = helper.make_node(
        "Scan",
        ["input0", "input1"],
        ["output0", "output1"],
        body=helper.make_graph(steps, "step", [sum_in, row], [sum_out, seen]),
        num_scan_inputs=1,
        scan_input_directions=direction,
        scan_output_directions=direction,
    )
    inputs, outputs = (
        [_port(f"{side}{i}", dtype, spec.shape) for i, spec in enumerate((state, rows))] for side in ("input", "output")
    )
    return _model(helper.make_graph([node], "case", inputs, outputs), 16)


def _type_text(dtype: Dtype) -> str:
    """Spells a dtype as a schema does, such as `tensor(float)`."""
    kind = helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)) if dtype is not Dtype.c32 else 0
    return f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})"


def _port(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _model(graph: Any, opset: int) -> Any:
    opsets = [helper.make_opsetid("", opset)]
    # From version 4 on, a model's constants need not be among its inputs.
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)
