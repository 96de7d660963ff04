// Each thread makes one element from its position alone. As it stands, this writes zeros.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i < params.count {
        result[i] = Result();
    }
}
