// Each thread computes one element of a 2D convolution of the images `a` with the weights `b`. As it stands, it has
// a stride of 1 and one group, and no padding, dilation or bias.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (id.y * 65535u + id.x) * 256u + thread;
    if i >= params.count {
        return;
    }
    let down = params.height - params.windowHeight + 1u;
    let across = params.width - params.windowWidth + 1u;
    let plane = i / (across * down);
    var weight = plane % params.filters * params.channels * params.windowHeight * params.windowWidth;
    var sum = 0.0;
    for (var channel = 0u; channel < params.channels; channel++) {
        let top = (plane / params.filters * params.channels + channel) * params.height + i / across % down;
        for (var y = 0u; y < params.windowHeight; y++) {
            for (var x = 0u; x < params.windowWidth; x++) {
                sum += f32(a[(top + y) * params.width + i % across + x]) * f32(b[weight]);
                weight++;
            }
        }
    }
    result[i] = Result(sum);
}
