{% include "_rows.wgsl" %}

@group(0) @binding(0) var<storage, read> x: array<{{ scalar }}>;
@group(0) @binding(1) var<storage, read> scale: array<{{ scalar }}>;
@group(0) @binding(2) var<storage, read> bias: array<{{ scalar }}>;
@group(0) @binding(3) var<storage, read_write> y: array<{{ scalar }}>;
@group(0) @binding(4) var<storage, read_write> means: array<f32>;
@group(0) @binding(5) var<storage, read_write> inverse_deviations: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let seat = take_seat(id, thread);
    var total = 0.0;
    for (var k = seat.member; k < seat.length; k += TEAM) {
        total += f32(x[offset(seat, k)]);
    }
    let mean = team_sum(seat, total) / f32(LENGTH);
    // A second pass, because the mean of squares less the squared mean cancels when the mean is large.
    var squares = 0.0;
    for (var k = seat.member; k < seat.length; k += TEAM) {
        let centred = f32(x[offset(seat, k)]) - mean;
        squares += centred * centred;
    }
    let inverse_deviation = inverseSqrt(team_sum(seat, squares) / f32(LENGTH) + {{ epsilon }});
    for (var k = seat.member; k < seat.length; k += TEAM) {
        let i = offset(seat, k);
        var value = (f32(x[i]) - mean) * inverse_deviation * f32(scale[{{ scale_offset }}]);
        {% if bias_offset %}
        value += f32(bias[{{ bias_offset }}]);
        {% endif %}
        y[i] = {{ scalar }}(value);
    }
    if seat.member == 0u && seat.row < ROWS {
        means[seat.row] = mean;
        inverse_deviations[seat.row] = inverse_deviation;
    }
}
