"""Old versions of lavapipe silently end a shader's loops after 65,535 iterations in all. This module finds out whether
a driver does that, and whether a kernel's loops ran long enough for it to matter."""

from collections.abc import Callable
from dataclasses import replace

from opgauge import wgsl
from opgauge.runtimes.webgpu.adapter import Adapter
from opgauge.runtimes.webgpu.outline import Outline
from opgauge.runtimes.webgpu.program import Program
from opgauge.wgsl._plan import Buffer, Plan

NOTE = (
    "note that its loops ran long, and this driver ends a shader's loops after 65,535 iterations in all, "
    "which newer Mesa does not"
)
# The driver also counts each loop's last test and the iterations of neighbouring invocations, so this is well short.
LONG = 16_384

_COUNT_TO_70000 = """
@group(0) @binding(0) var<storage, read_write> count: u32;
@compute @workgroup_size(1)
fn main() {
    var n = 0u;
    // The condition is one that no compiler can see through.
    for (var x = count; x != 0u && n < 70000u; x = x * 1664525u + 1013904223u) { n++; }
    count = n;
}
"""
# Its binding is the last that WebGPU allows, which no kernel is likely to use.
_COUNTER = f"""
@group(0) @binding(999) var<storage, read_write> opgauge_is_long: u32;
var<private> opgauge_iterations: u32;
fn opgauge_count() {{ opgauge_iterations++; if opgauge_iterations == {LONG}u {{ opgauge_is_long = 1u; }} }}
"""


def cuts_loops_short(adapter: Adapter) -> bool:
    plan = Plan(adapter.limits)
    with plan.recording():
        count = wgsl.constant((1).to_bytes(4, "little"))
        wgsl.dispatch(_COUNT_TO_70000, {"count": count}, workgroups=1)
    return Program(adapter, plan, 0, _reader(count))() != 70000


def has_long_loops(adapter: Adapter, plan: Plan) -> bool:
    """Runs the plan again, with each invocation counting the iterations of its loops."""
    counting = replace(plan, contents=dict(plan.contents))
    flag = counting.new_buffer([1], "uint32", bytes(4))
    counting.dispatches = [
        replace(each, shader=_counting(each.shader), bindings=each.bindings | {"opgauge_is_long": flag})
        for each in plan.dispatches
    ]
    has_loops = any(new.shader != old.shader for new, old in zip(counting.dispatches, plan.dispatches, strict=True))
    return has_loops and Program(adapter, counting, 0, _reader(flag))() == 1


def _counting(shader: str) -> str:
    pieces, start, is_in_header = [], 0, False
    for token in (token for statement in Outline(shader).statements for token in statement):
        if token.text == "{" and is_in_header:
            pieces.append(shader[start : token.end])
            start = token.end
        is_in_header = token.text in ("for", "while", "loop") or (is_in_header and token.text != "{")
    return " opgauge_count(); ".join([*pieces, shader[start:]]) + _COUNTER if pieces else shader


def _reader(word: Buffer) -> Callable[[Program], int]:
    return lambda program: int.from_bytes(program.download(word), "little")
