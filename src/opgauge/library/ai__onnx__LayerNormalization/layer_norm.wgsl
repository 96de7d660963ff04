{% include "_webgpu/rows.wgsl" %}

@group(0) @binding(0) var<storage, read> x: array<{{ scalar }}>;
@group(0) @binding(1) var<storage, read> scale: array<{{ scalar }}>;
@group(0) @binding(2) var<storage, read> bias: array<{{ scalar }}>;
@group(0) @binding(3) var<storage, read_write> y: array<{{ scalar }}>;
@group(0) @binding(4) var<storage, read_write> means: array<f32>;
@group(0) @binding(5) var<storage, read_write> inverse_deviations: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let coords = thread_coords(id, thread);
    var total = 0.0;
    for (var k = coords.member; k < coords.length; k += TEAM) {
        total += f32(x[offset(coords, k)]);
    }
    let mean = team_sum(coords, total) / f32(LENGTH);
    // A second pass, because the mean of squares less the squared mean cancels when the mean is large.
    var squares = 0.0;
    for (var k = coords.member; k < coords.length; k += TEAM) {
        let centred = f32(x[offset(coords, k)]) - mean;
        squares += centred * centred;
    }
    let inverse_deviation = inverseSqrt(team_sum(coords, squares) / f32(LENGTH) + {{ epsilon }});
    for (var k = coords.member; k < coords.length; k += TEAM) {
        let i = offset(coords, k);
        var value = (f32(x[i]) - mean) * inverse_deviation * f32(scale[{{ scale_offset }}]);
        {% if bias_offset %}
        value += f32(bias[{{ bias_offset }}]);
        {% endif %}
        y[i] = {{ scalar }}(value);
    }
    if coords.member == 0u && coords.row < ROWS {
        means[coords.row] = mean;
        inverse_deviations[coords.row] = inverse_deviation;
    }
}
