import struct

from opgauge import wgsl

SHADER = """
@group(0) @binding(0) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> y: array<vec4<f32>>;
@group(0) @binding(2) var<uniform> vectors: u32;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < vectors {
        y[id.x] = max(x[id.x], vec4(0.0));
    }
}
"""


def ai__onnx__Relu_kernel_impl(x: wgsl.Buffer) -> wgsl.Buffer:
    if x.dtype != "float32":
        raise NotImplementedError("float32 only")
    y = wgsl.empty(x.shape, x.dtype)
    vectors = (x.size + 3) // 4
    bindings = {"x": x, "y": y, "vectors": wgsl.constant(struct.pack("I", vectors))}
    wgsl.dispatch(SHADER, bindings, workgroups=(vectors + 255) // 256)
    return y
