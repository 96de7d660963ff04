"""One dispatch, as defined since opset 13. Reads each row three times, twice from cache, and writes it once."""

import math

from opgauge import wgsl
from opgauge.library._shaders import float_type, run_over_rows


def ai__onnx__Softmax_kernel_impl(x: wgsl.Buffer, axis: int = -1) -> wgsl.Buffer:
    y = wgsl.empty(x.shape, x.dtype)
    length, *inner = x.shape[axis:]
    run_over_rows("ai__onnx__Softmax/softmax.wgsl", {"x": x, "y": y}, length, math.prod(inner), scalar=float_type(x))
    return y
