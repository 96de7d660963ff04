{% include "_webgpu/prelude.wgsl" %}

{% set element = "vec4<%s>" % scalar if vectors else scalar %}
@group(0) @binding(0) var<storage, read> a: array<{{ element }}>;
@group(0) @binding(1) var<storage, read> b: array<{{ element }}>;
@group(0) @binding(2) var<storage, read_write> c: array<{{ element }}>;

{% for name, offset in [("a", a_offset), ("b", b_offset)] %}
fn {{ name }}_at(i: u32) -> {{ element }} {
    let at = {{ offset }};
    {% if packed > 1 %}
    return {{ name }}[at / {{ packed }}u] >> (at % {{ packed }}u * {{ 32 // packed }}u);
    {% else %}
    return {{ name }}[at];
    {% endif %}
}

{% endfor %}
@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = workgroup_index(id) * {{ threads }}u + thread;
    if i >= {{ count }}u {
        return;
    }
    {% if packed > 1 %}
    // WGSL has no narrow integers, so a thread makes a whole word. Signed or not, the low bits are the same.
    var word = 0u;
    for (var k = 0u; k < {{ packed }}u; k++) {
        let sum = a_at(i * {{ packed }}u + k) + b_at(i * {{ packed }}u + k);
        word = insertBits(word, sum, k * {{ 32 // packed }}u, {{ 32 // packed }}u);
    }
    c[i] = word;
    {% else %}
    c[i] = a_at(i) + b_at(i);
    {% endif %}
}
