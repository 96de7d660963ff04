// Each thread computes one element from two. As it stands, this adds them, and it broadcasts only by
// repeating the whole of the smaller input.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i < params.count {
        let x = f32(a[i % params.aCount]);
        let y = f32(b[i % params.bCount]);
        result[i] = Result(x + y);
    }
}
