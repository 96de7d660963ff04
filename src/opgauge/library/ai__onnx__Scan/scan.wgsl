// A workgroup takes a tile of COLUMNS vectors by GROUPS * RUN steps, and a thread takes one run of it.
// Loops over a run are unrolled here, so that its values stay in registers and its loads overlap.
{% include "_prelude.wgsl" %}

{% macro vector_of(type) %}{{ "vec%d<%s>" % (vector, type) if vector > 1 else type }}{% endmacro %}
alias Stored = {{ vector_of(scalar) }};
alias Sum = {{ vector_of("f32") }};

const STEPS = {{ steps }}u;
const WIDTH = {{ width }}u;
const COLUMNS = {{ columns }}u;
const GROUPS = {{ groups }}u;
const RUN = {{ run }}u;
const STRIPS = {{ strips }}u;
const CHUNKS = {{ chunks }}u;

@group(0) @binding(0) var<storage, read> state: array<Stored>;
@group(0) @binding(1) var<storage, read> source: array<Stored>;
@group(0) @binding(2) var<storage, read_write> last: array<Stored>;
@group(0) @binding(3) var<storage, read_write> result: array<Stored>;
// A row for each chunk: its sum, or the sum of it and all before it.
@group(0) @binding(4) var<storage, read> earlier: array<Sum>;
@group(0) @binding(5) var<storage, read_write> sums: array<Sum>;

// A tree of sums, eight to a node. A gap after every eight keeps their readers on different banks.
{% for count in levels %}
var<workgroup> level{{ loop.index0 }}: array<Sum, {{ (count + count // 8) * columns }}>;
{% endfor %}

fn slot(entry: u32, column: u32) -> u32 {
    return (entry + entry / 8u) * COLUMNS + column;
}

struct Scanned { before: Sum, total: Sum }

// Over the groups of a column: the sum of those before this one, and of all.
fn scan_groups(value: Sum, group: u32, column: u32) -> Scanned {
    level0[slot(group, column)] = value;
    {% for count in levels[1:] %}
    {% set below = loop.index0 %}
    {% set fan = levels[below] // count %}
    workgroupBarrier();
    if group < {{ count }}u {
        {% for i in range(fan) %}
        let child{{ i }} = level{{ below }}[slot(group * {{ fan }}u + {{ i }}u, column)];
        {% endfor %}
        var sum = Sum();
        {% for i in range(fan) %}
        level{{ below }}[slot(group * {{ fan }}u + {{ i }}u, column)] = sum;
        sum += child{{ i }};
        {% endfor %}
        level{{ below + 1 }}[slot(group, column)] = sum;
    }
    {% endfor %}
    workgroupBarrier();
    var before = Sum();
    {% for count in levels[:-1] %}
    before += level{{ loop.index0 }}[slot(group / {{ groups // count }}u, column)];
    {% endfor %}
    return Scanned(before, level{{ levels | length - 1 }}[column]);
}

fn place(step: u32, lane: u32) -> u32 {
    return {{ "(STEPS - 1u - step)" if reverse else "step" }} * WIDTH + lane;
}

// Zero outside the tensor. Clamping in place of a branch lets several loads be in flight.
fn load(step: u32, lane: u32) -> Sum {
    return select(Sum(), Sum(source[place(min(step, STEPS - 1u), lane)]), step < STEPS);
}

struct Seat { chunk: u32, group: u32, column: u32, lane: u32, writes: bool }

// A thread past the edge repeats the last lane and writes nothing, since it must reach every barrier.
fn take_seat(id: vec3<u32>, thread: u32) -> Seat {
    let tile = workgroup_index(id);
    let lane = tile % STRIPS * COLUMNS + thread % COLUMNS;
    let writes = lane < WIDTH && tile < STRIPS * CHUNKS;
    return Seat(min(tile / STRIPS, CHUNKS - 1u), thread / COLUMNS, thread % COLUMNS, min(lane, WIDTH - 1u), writes);
}

@compute @workgroup_size(GROUPS * COLUMNS)
fn sum_tiles(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let seat = take_seat(id, thread);
    var sum = Sum();
    {% for i in range(run) %}
    sum += load((seat.chunk * RUN + {{ i }}u) * GROUPS + seat.group, seat.lane);
    {% endfor %}
    let total = scan_groups(sum, seat.group, seat.column).total;
    if seat.writes && seat.group == 0u {
        sums[seat.chunk * WIDTH + seat.lane] = total;
    }
}

@compute @workgroup_size(GROUPS * COLUMNS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let seat = take_seat(id, thread);
    let first = (seat.chunk * GROUPS + seat.group) * RUN;
    var carry = Sum(state[seat.lane]);
    {% for i in range(run) %}
    let prefix{{ i }} = {{ "prefix%d + " % (i - 1) if i }}load(first + {{ i }}u, seat.lane);
    {% endfor %}

    {% if carry == "scanned" %}
    if seat.chunk > 0u {
        carry += earlier[(seat.chunk - 1u) * WIDTH + seat.lane];
    }
    {% elif carry %}
    var share = Sum();
    {% if carry == "source" %}
    for (var chunk = 0u; chunk < seat.chunk; chunk += {{ batch }}u) {
        {% for i in range(batch * run) %}
        let step{{ i }} = (chunk * RUN + {{ i }}u) * GROUPS + seat.group;
        let term{{ i }} = Sum(source[place(min(step{{ i }}, seat.chunk * RUN * GROUPS), seat.lane)]);
        share += select(Sum(), term{{ i }}, chunk + {{ i // run }}u < seat.chunk);
        {% endfor %}
    }
    {% else %}
    {% for start in range(0, chunks - 1, groups) %}
    let chunk{{ start }} = {{ start }}u + seat.group;
    share += select(Sum(), earlier[min(chunk{{ start }}, seat.chunk) * WIDTH + seat.lane], chunk{{ start }} < seat.chunk);
    {% endfor %}
    {% endif %}
    carry += scan_groups(share, seat.group, seat.column).total;
    workgroupBarrier();
    {% endif %}

    let before = carry + scan_groups(prefix{{ run - 1 }}, seat.group, seat.column).before;
    if seat.writes {
        {% for i in range(run) %}
        if first + {{ i }}u < STEPS {
            result[place(first + {{ i }}u, seat.lane)] = Stored(before + prefix{{ i }});
        }
        {% endfor %}
        // Steps past the end added zero.
        if first == (STEPS - 1u) / RUN * RUN {
            last[seat.lane] = Stored(before + prefix{{ run - 1 }});
        }
    }
}
