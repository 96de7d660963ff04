"""This module wraps an ONNX Runtime session on the CPU as a function of tensors."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy
import torch

from opgauge.ops.onnx.arrays import is_exotic, to_array, to_tensor
from opgauge.ops.operator import Function
from opgauge.records.arguments import DTYPES
from opgauge.records.errors import missing_extra


def onnxruntime_function(models: Callable[[], Iterable[Any]]) -> Function:
    """Makes a function that runs the first model that ONNX Runtime accepts, or raises NotImplementedError."""
    opened = cache(lambda: _open(models))
    return lambda *tensors, **_: opened()(*tensors)


def _open(models: Callable[[], Iterable[Any]]) -> Function:
    try:
        import onnxruntime
        from onnx import helper
    except ModuleNotFoundError:
        raise NotImplementedError(missing_extra("ONNX Runtime", "onnx")) from None
    model, session = _first_accepted(models())
    names = [port.name for port in model.graph.input]
    types = [port.type.tensor_type.elem_type for port in model.graph.input]
    kinds = [helper.tensor_dtype_to_np_dtype(kind) for kind in types]
    exotic_outputs = any("bfloat16" in port.type or "float8" in port.type for port in session.get_outputs())
    is_plain = not exotic_outputs and not any(is_exotic(DTYPES[kind.name]) for kind in kinds)

    def compute(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
        arrays = [to_array(tensor.contiguous()) for tensor in tensors if tensor is not None]
        if is_plain:
            return list(map(to_tensor, session.run(None, dict(zip(names, arrays, strict=True)))))
        # Its numpy interface lacks bfloat16 and float8, so those cross as raw memory.
        values = map(onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type, map(_raw, arrays), types)
        outputs = session.run_with_ort_values(None, dict(zip(names, values, strict=True)))
        return [_from_memory(each, helper.tensor_dtype_to_np_dtype(each.element_type())) for each in outputs]

    places = list(model.graph.node[0].output)

    def run(*tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
        outputs = iter(compute(tensors))
        return [next(outputs) if name else None for name in places]

    return run


def _raw(array: Any) -> Any:
    return array.view(f"u{array.itemsize}")


def _from_memory(value: Any, dtype: Any) -> torch.Tensor:
    size = value.tensor_size_in_bytes()
    memory = ctypes.string_at(value.data_ptr(), size) if size else b""
    return to_tensor(numpy.frombuffer(memory, dtype).reshape(value.shape()))


def _first_accepted(models: Iterable[Any]) -> tuple[Any, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin after a call would slow whichever side is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    refusal = ""
    for model in models:
        try:
            return model, onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base.
            refusal = str(error)
    raise NotImplementedError(f"ONNX Runtime {onnxruntime.__version__} does not take this case: {refusal}")
