"""The oracle for most standard operators, which is ONNX's reference implementation made to compute in float64."""

import importlib.util
import warnings
from functools import cache
from typing import Any

import numpy
import torch
from onnx import ModelProto, TensorProto, defs, shape_inference, version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from opgauge.ops.onnx.arrays import numpy_dtype, to_array, to_tensor
from opgauge.ops.onnx.node import Node
from opgauge.ops.operator import Function
from opgauge.records.arguments import DTYPES

# What these compute depends on their inputs' dtypes, so they run in those.
_DEFINED_BY_DTYPE = frozenset({"BitCast", "Cast", "CastLike", "DequantizeLinear", "DequantizePacked", "QuantizeLinear"})
# The reference rounds to float32 inside these operators, whatever it is given. Each maps to its module there.
_ROUNDING = {
    "CausalConvWithState": "op_causal_conv_with_state",
    "LinearAttention": "op_linear_attention",
    "HammingWindow": "op_hamming_window",
    "RMSNormalization": "op_rms_normalization",
    "LayerNormalization": "op_layer_normalization",
}
# These operators have an attribute that sets the precision of a step, and the reference accepts float64 in it.
_PRECISIONS = {
    "Attention": "softmax_precision",
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], "output_datatype"),
}
# Each of these deprecated operators has become another one.
_SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}
# The reference lacks the Resize of models that come from TensorFlow. Another one picks the same pixels.
_TENSORFLOW_NEAREST = {
    "mode": "nearest",
    "coordinate_transformation_mode": "tf_half_pixel_for_nn",
    "nearest_mode": "floor",
}
_SAME_PIXELS = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}


class Erf(OpRun):
    """An Erf that keeps float64. The reference's own returns float32, and Gelu is defined through it."""

    def _run(self, x: Any) -> tuple[Any]:
        return (torch.erf(to_tensor(x.astype(numpy.float64))).numpy().astype(x.dtype),)


class _DoubleNumpy:
    """A stand-in for the numpy module, in which `float32` means float64."""

    float32 = numpy.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(numpy, name)


@cache
def _in_double(op_type: str, opset: int) -> type[OpRun]:
    """Loads the reference's class for an operator from a private copy of its module, which uses `_DoubleNumpy`."""
    spec = importlib.util.find_spec(f"onnx.reference.ops.{_ROUNDING[op_type]}")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["np"] = _DoubleNumpy()
    names = [*(f"{op_type}_{version}" for version in range(opset, 0, -1)), op_type]
    base = next(vars(module)[name] for name in names if name in vars(module))
    return type(op_type, (base,), {"op_schema": defs.get_schema(op_type, opset)})


def reference_oracle(node: Node, device: torch.device) -> Function:
    """Makes a function that takes float64 tensors, and returns its floating-point outputs in float64."""
    dtypes = [
        spec and (numpy.dtype("float64") if _widens(node, spec.dtype.is_float) else numpy_dtype(spec.dtype))
        for spec in node.inputs
    ]

    @cache
    def evaluator() -> ReferenceEvaluator:
        model = _upgraded(node.model(dtypes=dtypes, **_changed_attributes(node)), node.op_type)
        widened = [_in_double(node.op_type, model.opset_import[0].version)] if node.op_type in _ROUNDING else []
        return ReferenceEvaluator(model, new_ops=[Erf, *widened])

    def oracle(*tensors: torch.Tensor | None, **_: Any) -> list[torch.Tensor]:
        with warnings.catch_warnings(action="ignore"):
            feeds = {
                f"input{i}": to_array(each).astype(dtypes[i]) for i, each in enumerate(tensors) if each is not None
            }
            outputs = [numpy.asarray(output) for output in evaluator().run(None, feeds)]
            wide = [each.astype(numpy.float64) if DTYPES[each.dtype.name].is_float else each.copy() for each in outputs]
        return [to_tensor(each).to(device) for each in wide]

    return oracle


def _changed_attributes(node: Node) -> dict[str, Any]:
    """Returns the changes that the reference needs in order to compute this node, and to do so in float64."""
    given = node.defaults | node.attributes
    if (precision := _PRECISIONS.get(node.op_type)) in node.schema.attributes:
        return {precision: TensorProto.DOUBLE}
    if _TENSORFLOW_NEAREST.items() <= given.items():
        return _SAME_PIXELS
    # The version converter would leave this unused attribute in an opset that lacks it.
    return {"value": None} if node.op_type == "Pad" and given["mode"] != "constant" else {}


def _upgraded(model: ModelProto, op_type: str) -> ModelProto:
    """Converts a model to its operator's newest opset, since the reference lacks or misreads many older versions."""
    newest = defs.get_schema(_SUCCESSORS.get(op_type, op_type)).since_version
    try:
        return version_converter.convert_version(model, newest) if model.opset_import[0].version < newest else model
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError):
        return model


def _widens(node: Node, is_float: bool) -> bool:
    return is_float and node.op_type not in _DEFINED_BY_DTYPE
