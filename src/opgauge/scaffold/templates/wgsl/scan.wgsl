// Each thread runs down the steps of one lane. As it stands, this is a prefix sum along the first axis.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let lane = (id.y * 65535u + id.x) * 256u + thread;
    if lane < params.lanes {
        var sum = 0.0;
        for (var step = 0u; step < params.steps; step++) {
            sum += f32(a[step * params.lanes + lane]);
            result[step * params.lanes + lane] = Result(sum);
        }
    }
}
