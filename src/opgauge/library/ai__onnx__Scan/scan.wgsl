// A workgroup takes a tile of COLUMNS vectors by GROUPS * RUN steps, and a thread takes one run of it.
// Loops over a run are unrolled here, so that its values stay in registers and its loads overlap.
{% include "_webgpu/prelude.wgsl" %}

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

struct Coords { chunk: u32, group: u32, column: u32, lane: u32, writes: bool }

// A thread past the edge repeats the last lane and writes nothing, since it must reach every barrier.
fn thread_coords(id: vec3<u32>, thread: u32) -> Coords {
    let tile = workgroup_index(id);
    let lane = tile % STRIPS * COLUMNS + thread % COLUMNS;
    let writes = lane < WIDTH && tile < STRIPS * CHUNKS;
    return Coords(min(tile / STRIPS, CHUNKS - 1u), thread / COLUMNS, thread % COLUMNS, min(lane, WIDTH - 1u), writes);
}

@compute @workgroup_size(GROUPS * COLUMNS)
fn sum_tiles(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let coords = thread_coords(id, thread);
    var sum = Sum();
    {% for i in range(run) %}
    sum += load((coords.chunk * RUN + {{ i }}u) * GROUPS + coords.group, coords.lane);
    {% endfor %}
    let total = scan_groups(sum, coords.group, coords.column).total;
    if coords.writes && coords.group == 0u {
        sums[coords.chunk * WIDTH + coords.lane] = total;
    }
}

@compute @workgroup_size(GROUPS * COLUMNS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let coords = thread_coords(id, thread);
    let first = (coords.chunk * GROUPS + coords.group) * RUN;
    var carry = Sum(state[coords.lane]);
    {% for i in range(run) %}
    let prefix{{ i }} = {{ "prefix%d + " % (i - 1) if i }}load(first + {{ i }}u, coords.lane);
    {% endfor %}

    {% if carry == "scanned" %}
    if coords.chunk > 0u {
        carry += earlier[(coords.chunk - 1u) * WIDTH + coords.lane];
    }
    {% elif carry %}
    var share = Sum();
    {% if carry == "source" %}
    for (var chunk = 0u; chunk < coords.chunk; chunk += {{ batch }}u) {
        {% for i in range(batch * run) %}
        let step{{ i }} = (chunk * RUN + {{ i }}u) * GROUPS + coords.group;
        let term{{ i }} = Sum(source[place(min(step{{ i }}, coords.chunk * RUN * GROUPS), coords.lane)]);
        share += select(Sum(), term{{ i }}, chunk + {{ i // run }}u < coords.chunk);
        {% endfor %}
    }
    {% else %}
    {% for start in range(0, chunks - 1, groups) %}
    let chunk{{ start }} = {{ start }}u + coords.group;
    share += select(Sum(), earlier[min(chunk{{ start }}, coords.chunk) * WIDTH + coords.lane], chunk{{ start }} < coords.chunk);
    {% endfor %}
    {% endif %}
    carry += scan_groups(share, coords.group, coords.column).total;
    workgroupBarrier();
    {% endif %}

    let before = carry + scan_groups(prefix{{ run - 1 }}, coords.group, coords.column).before;
    if coords.writes {
        {% for i in range(run) %}
        if first + {{ i }}u < STEPS {
            result[place(first + {{ i }}u, coords.lane)] = Stored(before + prefix{{ i }});
        }
        {% endfor %}
        // Steps past the end added zero.
        if first == (STEPS - 1u) / RUN * RUN {
            last[coords.lane] = Stored(before + prefix{{ run - 1 }});
        }
    }
}
