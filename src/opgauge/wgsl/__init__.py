"""This is the API with which a WGSL kernel's Python function describes its work. See docs/guides/kernels.md.

The function gets a `Buffer` for each tensor, and returns the buffers that hold its outputs. These calls only record a
plan. The runtime then compiles it, runs it and times it.
"""

from collections.abc import Mapping, Sequence

from opgauge.wgsl._plan import Buffer, Dispatch, current_plan

__all__ = ["Buffer", "constant", "dispatch", "empty", "limits", "zeros"]

_CLEAR = """
@group(0) @binding(0) var<storage, read_write> words: array<vec4<u32>>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    for (var i = id.x; i < arrayLength(&words); i += groups.x * 256u) { words[i] = vec4<u32>(); }
}
"""


def empty(shape: Sequence[int], dtype: str) -> Buffer:
    """Makes an output or a scratch buffer, with undefined contents. `dtype` is a name such as "float32"."""
    return current_plan().new_buffer(shape, dtype)


def zeros(shape: Sequence[int], dtype: str) -> Buffer:
    """Makes a buffer that is cleared at this point of every run. The clearing is a dispatch, and is timed."""
    buffer = empty(shape, dtype)
    dispatch(_CLEAR, {"words": buffer}, workgroups=min(buffer.nbytes // 4096 + 1, 4096))
    return buffer


def constant(data: bytes) -> Buffer:
    """Makes a buffer that holds these bytes, such as parameters from `struct.pack`. The upload is not timed."""
    contents = bytes(memoryview(data))
    return current_plan().new_buffer([len(contents)], "uint8", contents)


def dispatch(
    shader: str,
    bindings: Mapping[str, Buffer],
    *,
    workgroups: int | Sequence[int],
    entry: str = "main",
    overrides: Mapping[str, float] | None = None,
) -> None:
    """Runs the shader's function `entry` after all earlier dispatches. `bindings` has a buffer for each variable."""
    counts = [workgroups] if isinstance(workgroups, int) else list(workgroups)
    if not 1 <= len(counts) <= 3 or not all(isinstance(count, int) and count >= 0 for count in counts):
        raise ValueError(f"workgroups must be one to three whole numbers, not {workgroups!r}")
    plan = current_plan()
    for name, buffer in bindings.items():
        if not plan.owns(buffer):
            raise TypeError(f"`{name}` must be bound to a buffer of this call, not {buffer!r}")
    x, y, z = [*counts, 1, 1][:3]
    plan.dispatches.append(Dispatch(shader, entry, dict(bindings), (x, y, z), tuple((overrides or {}).items())))


def limits() -> Mapping[str, int]:
    """Returns the adapter's limits, under names such as "max-compute-invocations-per-workgroup"."""
    return current_plan().limits
