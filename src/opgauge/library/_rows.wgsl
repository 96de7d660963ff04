// A team of threads works on each row, and a workgroup holds several teams when rows are short.
{% include "_prelude.wgsl" %}

const ROWS = {{ rows }}u;
const LENGTH = {{ length }}u;
const INNER = {{ inner }}u;
const THREADS = {{ threads }}u;
const TEAM = {{ team }}u;
const TEAMS = THREADS / TEAM;

var<workgroup> partial: array<f32, THREADS>;

struct Seat { row: u32, team: u32, member: u32, length: u32 }

// A spare team gets an empty row, since it must still reach every barrier.
fn take_seat(id: vec3<u32>, thread: u32) -> Seat {
    let team = select(thread % TEAMS, thread / TEAM, INNER == 1u);
    let member = select(thread / TEAMS, thread % TEAM, INNER == 1u);
    let row = workgroup_index(id) * TEAMS + team;
    return Seat(row, team, member, select(0u, LENGTH, row < ROWS));
}

fn offset(seat: Seat, k: u32) -> u32 {
    return (seat.row / INNER * LENGTH + k) * INNER + seat.row % INNER;
}

{% for name, combined in [("sum", "a + b"), ("max", "max(a, b)")] %}
fn team_{{ name }}(seat: Seat, value: f32) -> f32 {
    let first = seat.team * TEAM;
    partial[first + seat.member] = value;
    workgroupBarrier();
    for (var half = TEAM / 2u; half > 0u; half /= 2u) {
        if seat.member < half {
            let a = partial[first + seat.member];
            let b = partial[first + seat.member + half];
            partial[first + seat.member] = {{ combined }};
        }
        workgroupBarrier();
    }
    let result = partial[first];
    workgroupBarrier();
    return result;
}

{% endfor %}
