"""This kernel computes softmax in one dispatch, with three passes over each row: maximum, sum and output.

A team of up to 256 threads takes each row, and reduces in workgroup memory. It reads the row three times, twice from
cache, and writes it once. It follows the operator's definition since opset 13.
"""

import math

from opgauge import wgsl

from .._webgpu.shaders import float_type, run_over_rows


def ai__onnx__Softmax_kernel_impl(x: wgsl.Buffer, axis: int = -1) -> wgsl.Buffer:
    y = wgsl.empty(x.shape, x.dtype)
    length, *inner = x.shape[axis:]
    run_over_rows("ai__onnx__Softmax/softmax.wgsl", {"x": x, "y": y}, length, math.prod(inner), scalar=float_type(x))
    return y
