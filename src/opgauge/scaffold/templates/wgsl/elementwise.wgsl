// Each thread computes one element. As it stands, this copies its input.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i < params.count {
        let x = f32(a[i]);
        result[i] = Result(x);
    }
}
