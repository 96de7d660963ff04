"""The shaders that measure an adapter's floor. One only moves bytes, and the other only does arithmetic."""

import numpy

from opgauge import wgsl

# Every adapter allows this many workgroups along one dimension.
MOST_WORKGROUPS = 65535

_STREAM = """
@group(0) @binding(0) var<storage, read> source: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> copy: array<vec4<u32>>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arrayLength(&copy) { copy[id.x] = source[id.x]; }
}
@compute @workgroup_size(256)
fn fill(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arrayLength(&copy) { copy[id.x] = vec4(id.x); }
}
"""
_STREAM_WORKGROUP_BYTES = 256 * 16

# WGSL has no matrix units, so its limit is that of multiply-adds: 16 independent chains in each thread.
_ARITHMETIC = """
@group(0) @binding(0) var<storage, read_write> sink: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    let step = vec4(Real(thread) / 128);
    var a = step + vec4(1, 2, 3, 4);
    var b = a + 4;
    var c = a + 8;
    var d = a + 12;
    for (var i = 0u; i < 1024u; i++) {
        a = fma(a, step, step);
        b = fma(b, step, step);
        c = fma(c, step, step);
        d = fma(d, step, step);
    }
    sink[thread] = f32(dot(a + b, c + d));
}
"""
WORKGROUP_FLOPS = 64 * 1024 * 16 * 2


def plan_stream(nbytes: int, largest_buffer: int, *, reads: bool) -> None:
    piece = min(largest_buffer, MOST_WORKGROUPS * _STREAM_WORKGROUP_BYTES)
    written = -(-nbytes // 2) if reads else nbytes
    for start in range(0, written, piece):
        size = min(piece, written - start)
        source = {"source": wgsl.constant(numpy.random.default_rng(0).bytes(size))} if reads else {}
        bindings, entry = source | {"copy": wgsl.empty([size], "uint8")}, "main" if reads else "fill"
        wgsl.dispatch(_STREAM, bindings, workgroups=-(-size // _STREAM_WORKGROUP_BYTES), entry=entry)


def plan_arithmetic(workgroups: int, *, half: bool) -> None:
    head = "enable f16;\nalias Real = f16;" if half else "alias Real = f32;"
    wgsl.dispatch(head + _ARITHMETIC, {"sink": wgsl.empty([64], "float32")}, workgroups=workgroups)
