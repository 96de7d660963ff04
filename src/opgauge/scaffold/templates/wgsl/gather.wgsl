// Each thread works out where one element of the result comes from. As it stands, this keeps the elements
// in their order, as a reshape does.
fn source_of(row: u32, column: u32) -> u32 {
    return row * params.width + column;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i < params.count {
        result[i] = Result(a[source_of(i / params.width, i % params.width)]);
    }
}
