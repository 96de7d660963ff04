"""This kernel computes layer norm in one dispatch, with three passes over each row: mean, variance and output.

A team of up to 256 threads takes each row, and reduces in workgroup memory. It reads the row three times, twice from
cache, and writes it once.
"""

import math

from opgauge import wgsl

from .._webgpu.shaders import broadcast_offset, float_type, run_over_rows

FLOAT32_STASH = 1


def ai__onnx__LayerNormalization_kernel_impl(
    x: wgsl.Buffer,
    scale: wgsl.Buffer,
    bias: wgsl.Buffer | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = FLOAT32_STASH,
) -> tuple[wgsl.Buffer, wgsl.Buffer, wgsl.Buffer]:
    if stash_type != FLOAT32_STASH:
        raise NotImplementedError("keeps its statistics in float32 only")
    normalised = x.shape[axis:]
    kept = (*x.shape[:axis], *[1] * len(normalised))
    y, means, inverse_deviations = (
        wgsl.empty(x.shape, x.dtype),
        wgsl.empty(kept, "float32"),
        wgsl.empty(kept, "float32"),
    )
    inputs = {"x": x, "scale": scale} | ({"bias": bias} if bias else {})
    run_over_rows(
        "ai__onnx__LayerNormalization/layer_norm.wgsl",
        inputs | {"y": y, "means": means, "inverse_deviations": inverse_deviations},
        math.prod(normalised),
        1,
        scalar=float_type(*inputs.values()),
        epsilon=float(epsilon),
        scale_offset=broadcast_offset(scale.shape, x.shape),
        bias_offset=bias and broadcast_offset(bias.shape, x.shape),
    )
    return y, means, inverse_deviations
