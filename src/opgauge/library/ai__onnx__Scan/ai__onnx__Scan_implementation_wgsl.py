"""This kernel computes a prefix sum down the first dimension, with no workgroup waiting for another.

WebGPU does not promise the forward progress that a look-back needs. Each workgroup scans one tile: a chunk of the
steps, across a strip of the lanes. The shape decides how a tile gets the sum of the steps before it:

- Short: one tile spans every step. One dispatch reads the input once and writes the output once.
- Wide, or small: each tile sums the earlier steps again, from cache. That is still one dispatch.
- Long with few lanes: one dispatch sums each tile, and a second adds up the earlier sums. The input is read twice.
- Longer still: between those two dispatches, this same function scans the tiles' sums.
"""

import math
from typing import NamedTuple

from opgauge import wgsl

from .._common.sizes import ceil_div, power_of_two
from .._webgpu.shaders import float_type, run_shader

_SHADER = "ai__onnx__Scan/scan.wgsl"
_COPY_STATE = """
@group(0) @binding(0) var<storage, read> state: array<u32>;
@group(0) @binding(1) var<storage, read_write> last: array<u32>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    for (var i = id.x; i < arrayLength(&last); i += 256u * 256u) { last[i] = state[i]; }
}
"""
# The most earlier sums that one thread adds up by itself.
SUMS_PER_THREAD = 16
LOADS_IN_FLIGHT = 8
# Up to here, reading the earlier steps again is quicker than a second dispatch.
REREAD_ELEMENTS = 32768
# The number of workgroups to aim for, which is about one for each multiprocessor of a large GPU.
WORKGROUPS = 128


class _Plan(NamedTuple):
    """A plan gives a tile's shape, `groups` x `run` steps of `columns` vectors. Each thread takes one run."""

    columns: int
    groups: int
    run: int
    rereads: bool


def _plan(steps: int, width: int, vector: int, most_threads: int) -> _Plan:
    widest, size = power_of_two(width), power_of_two(steps * width)
    threads = min(most_threads, 512)
    if steps <= 512 or (steps <= 4096 and width >= 64):
        # A strip is at least one 32-byte sector across, and up to a cache line where there are enough of them.
        columns = min(max(widest // WORKGROUPS, 8 // vector), 32 // vector)
        groups = min(power_of_two(ceil_div(steps, 4)), threads // columns)
        # With too few strips to fill the GPU, shorter tiles make more workgroups.
        run = min(power_of_two(ceil_div(steps, groups)), 16 if width // columns >= WORKGROUPS else 8)
        return _Plan(min(max(columns, 128 // groups), widest), groups, run, rereads=True)
    if size * vector <= REREAD_ELEMENTS:
        columns = min(widest, 8 // vector)
        return _Plan(columns, threads // columns, 2, rereads=True)
    columns, threads = min(widest, 32 // vector), 128 if vector == 4 else 256
    return _Plan(columns, threads // columns, min(max(size // threads // WORKGROUPS, 2), 32 // vector), rereads=False)


def ai__onnx__Scan_kernel_impl(
    initial_state: wgsl.Buffer, scan_input: wgsl.Buffer, reverse: int = 0
) -> tuple[wgsl.Buffer, wgsl.Buffer]:
    scalar = float_type(initial_state, scan_input)
    last, result = wgsl.empty(initial_state.shape, initial_state.dtype), wgsl.empty(scan_input.shape, scan_input.dtype)
    if scan_input.size == 0:
        wgsl.dispatch(_COPY_STATE, {"state": initial_state, "last": last}, workgroups=256)
        return last, result

    steps, lanes = scan_input.shape[0], initial_state.size
    vector = math.gcd(lanes, 4)
    width = lanes // vector
    plan = _plan(steps, width, vector, _most_threads(vector))
    strips, chunks = ceil_div(width, plan.columns), ceil_div(steps, plan.groups * plan.run)
    levels = [plan.groups]
    while levels[-1] > 1:
        levels.append(max(levels[-1] // 8, 1))
    values = plan._asdict() | {"scalar": scalar, "vector": vector, "steps": steps, "width": width, "reverse": reverse}
    values |= {"strips": strips, "chunks": chunks, "levels": levels, "batch": max(LOADS_IN_FLIGHT // plan.run, 1)}
    bindings = {"state": initial_state, "source": scan_input, "last": last, "result": result}

    carry = "source" if chunks > 1 else None
    if chunks > 1 and not plan.rereads:
        sums = wgsl.empty((chunks, lanes), "float32")
        run_shader(_SHADER, {"source": scan_input, "sums": sums}, strips * chunks, "sum_tiles", carry=None, **values)
        carry = "sums" if chunks <= SUMS_PER_THREAD * plan.groups else "scanned"
        bindings["earlier"] = (
            sums if carry == "sums" else ai__onnx__Scan_kernel_impl(wgsl.zeros([lanes], "float32"), sums)[1]
        )
    run_shader(_SHADER, bindings, strips * chunks, "main", carry=carry, **values)
    return last, result


def _most_threads(vector: int) -> int:
    """Returns the largest workgroup that fits. Its tree of sums takes under two vectors of memory for each thread."""
    limits = wgsl.limits()
    by_memory = limits["max-compute-workgroup-storage-size"] // (8 * vector)
    most = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], by_memory, 1024)
    return power_of_two(most + 1) // 2
