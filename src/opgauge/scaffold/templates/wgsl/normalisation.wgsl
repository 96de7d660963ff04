// Each workgroup reduces one row, and then rewrites it. As it stands, this is a softmax along the last axis.
var<workgroup> partial: array<f32, 256>;

// Every thread of the workgroup must call this, since a browser refuses a barrier that only some reach.
fn workgroup_reduce(value: f32, thread: u32, is_max: bool) -> f32 {
    partial[thread] = value;
    for (var half = 128u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half {
            let x = partial[thread];
            let y = partial[thread + half];
            partial[thread] = select(x + y, max(x, y), is_max);
        }
    }
    return workgroupUniformLoad(&partial[0]);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.y * 65535u + id.x;
    if row >= params.rowCount {
        return;
    }
    let first = row * params.width;
    var largest = f32(a[first]);
    for (var k = thread; k < params.width; k += 256u) {
        largest = max(largest, f32(a[first + k]));
    }
    largest = workgroup_reduce(largest, thread, true);
    var sum = 0.0;
    for (var k = thread; k < params.width; k += 256u) {
        sum += exp(f32(a[first + k]) - largest);
    }
    sum = workgroup_reduce(sum, thread, false);
    for (var k = thread; k < params.width; k += 256u) {
        result[first + k] = Result(exp(f32(a[first + k]) - largest) / sum);
    }
}
