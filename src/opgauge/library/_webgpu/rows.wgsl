// These functions reduce along rows. A team of threads works on each row, and a workgroup holds several teams
// when rows are short.
{% include "_webgpu/prelude.wgsl" %}

const ROWS = {{ rows }}u;
const LENGTH = {{ length }}u;
const INNER = {{ inner }}u;
const THREADS = {{ threads }}u;
const TEAM = {{ team }}u;
const TEAMS = THREADS / TEAM;

var<workgroup> partial: array<f32, THREADS>;

struct Coords { row: u32, team: u32, member: u32, length: u32 }

// A spare team gets an empty row, since it must still reach every barrier.
fn thread_coords(id: vec3<u32>, thread: u32) -> Coords {
    let team = select(thread % TEAMS, thread / TEAM, INNER == 1u);
    let member = select(thread / TEAMS, thread % TEAM, INNER == 1u);
    let row = workgroup_index(id) * TEAMS + team;
    return Coords(row, team, member, select(0u, LENGTH, row < ROWS));
}

fn offset(coords: Coords, k: u32) -> u32 {
    return (coords.row / INNER * LENGTH + k) * INNER + coords.row % INNER;
}

{% for name, combined in [("sum", "a + b"), ("max", "max(a, b)")] %}
fn team_{{ name }}(coords: Coords, value: f32) -> f32 {
    let first = coords.team * TEAM;
    partial[first + coords.member] = value;
    workgroupBarrier();
    for (var half = TEAM / 2u; half > 0u; half /= 2u) {
        if coords.member < half {
            let a = partial[first + coords.member];
            let b = partial[first + coords.member + half];
            partial[first + coords.member] = {{ combined }};
        }
        workgroupBarrier();
    }
    let result = partial[first];
    workgroupBarrier();
    return result;
}

{% endfor %}
