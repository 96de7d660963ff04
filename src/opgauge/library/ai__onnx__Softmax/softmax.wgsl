{% include "_rows.wgsl" %}

@group(0) @binding(0) var<storage, read> x: array<{{ scalar }}>;
@group(0) @binding(1) var<storage, read_write> y: array<{{ scalar }}>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let seat = take_seat(id, thread);
    var largest = -3.4028234e38;
    for (var k = seat.member; k < seat.length; k += TEAM) {
        largest = max(largest, f32(x[offset(seat, k)]));
    }
    largest = team_max(seat, largest);
    var total = 0.0;
    for (var k = seat.member; k < seat.length; k += TEAM) {
        total += exp(f32(x[offset(seat, k)]) - largest);
    }
    total = team_sum(seat, total);
    for (var k = seat.member; k < seat.length; k += TEAM) {
        y[offset(seat, k)] = {{ scalar }}(exp(f32(x[offset(seat, k)]) - largest) / total);
    }
}
