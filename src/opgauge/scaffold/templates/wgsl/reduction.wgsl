// Each workgroup reduces one row to one element. As it stands, this sums along the last axis.
var<workgroup> partial: array<f32, 256>;

// Every thread of the workgroup must call this, since a browser refuses a barrier that only some reach.
fn workgroup_sum(value: f32, thread: u32) -> f32 {
    partial[thread] = value;
    for (var half = 128u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half {
            partial[thread] = partial[thread] + partial[thread + half];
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
    var sum = 0.0;
    for (var k = thread; k < params.width; k += 256u) {
        sum += f32(a[row * params.width + k]);
    }
    let total = workgroup_sum(sum, thread);
    if thread == 0u {
        result[row] = Result(total);
    }
}
