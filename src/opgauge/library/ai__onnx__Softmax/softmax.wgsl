{% include "_webgpu/rows.wgsl" %}

@group(0) @binding(0) var<storage, read> x: array<{{ scalar }}>;
@group(0) @binding(1) var<storage, read_write> y: array<{{ scalar }}>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let coords = thread_coords(id, thread);
    var largest = -3.4028234e38;
    for (var k = coords.member; k < coords.length; k += TEAM) {
        largest = max(largest, f32(x[offset(coords, k)]));
    }
    largest = team_max(coords, largest);
    var total = 0.0;
    for (var k = coords.member; k < coords.length; k += TEAM) {
        total += exp(f32(x[offset(coords, k)]) - largest);
    }
    total = team_sum(coords, total);
    for (var k = coords.member; k < coords.length; k += TEAM) {
        y[offset(coords, k)] = {{ scalar }}(exp(f32(x[offset(coords, k)]) - largest) / total);
    }
}
