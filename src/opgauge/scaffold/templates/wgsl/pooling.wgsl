// Each thread reduces one window of an image. As it stands, this takes the maximum of windows that lie side by side.
const WINDOW = 2u;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i >= params.count {
        return;
    }
    let top = i / (params.across * params.down) * params.height + i / params.across % params.down * WINDOW;
    let corner = top * params.width + i % params.across * WINDOW;
    var largest = f32(a[corner]);
    for (var y = 0u; y < WINDOW; y++) {
        for (var x = 0u; x < WINDOW; x++) {
            largest = max(largest, f32(a[corner + y * params.width + x]));
        }
    }
    result[i] = Result(largest);
}
