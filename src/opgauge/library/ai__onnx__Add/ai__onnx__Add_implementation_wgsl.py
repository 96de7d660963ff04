"""This kernel adds two tensors, with broadcasting, in one dispatch.

Each thread makes one output element, or a `vec4` where the rows allow it, or one 32-bit word of narrow integers. It
reads each input once and writes the output once.
"""

import numpy

from opgauge import wgsl

from .._common.sizes import ceil_div
from .._webgpu.shaders import THREADS, broadcast_offset, float_type, run_shader

# Integers are added as unsigned words, with this many in each.
_PER_WORD = {"int32": 1, "uint32": 1, "int16": 2, "uint16": 2, "int8": 4, "uint8": 4}


def ai__onnx__Add_kernel_impl(a: wgsl.Buffer, b: wgsl.Buffer) -> wgsl.Buffer:
    scalar, packed = ("u32", _PER_WORD[a.dtype]) if a.dtype in _PER_WORD else (float_type(a, b), 1)
    c = wgsl.empty(numpy.broadcast_shapes(a.shape, b.shape), a.dtype)
    shapes = [(c.size,)] * 3 if a.size == b.size == c.size else [each.shape or (1,) for each in (a, b, c)]
    # Buffers are padded to whole vectors, so a single row need not divide by four.
    width = shapes[2][-1]
    vectors = packed == 1 and all(shape[-1] == width for shape in shapes) and (width % 4 == 0 or width == c.size)
    a_shape, b_shape, c_shape = ((*shape[:-1], ceil_div(width, 4)) if vectors else shape for shape in shapes)
    count = ceil_div(c.size, 4 if vectors else packed)
    run_shader(
        "ai__onnx__Add/add.wgsl",
        {"a": a, "b": b, "c": c},
        ceil_div(count, THREADS),
        scalar=scalar,
        vectors=vectors,
        packed=packed,
        count=count,
        threads=THREADS,
        a_offset=broadcast_offset(a_shape, c_shape),
        b_offset=broadcast_offset(b_shape, c_shape),
    )
    return c
