"""These helpers render and dispatch the WGSL shaders, which are Jinja templates with the case's shape compiled in."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from opgauge import wgsl

from .._common.sizes import ceil_div, merge_dims, power_of_two

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FLOATS = {"float32": "f32", "float16": "f16"}
# WebGPU's default limit, which every adapter reaches.
THREADS = 256


def run_shader(
    template: str, bindings: dict[str, wgsl.Buffer], workgroups: int, entry: str = "main", **values: Any
) -> None:
    """Renders a template, named by its path in the library, and dispatches it.

    One dimension may not hold all the workgroups, so they go over two. The prelude's `workgroup_index` gives each its
    number back.
    """
    if workgroups:
        rows = ceil_div(workgroups, wgsl.limits()["max-compute-workgroups-per-dimension"])
        across = ceil_div(workgroups, rows)
        shader = _TEMPLATES.get_template(template).render(across=across, **values)
        wgsl.dispatch(shader, bindings, workgroups=(across, rows), entry=entry)


def float_type(*buffers: wgsl.Buffer) -> str:
    """Returns the WGSL type of these buffers' elements, and declines unless all are float32 or all float16."""
    dtypes = {buffer.dtype for buffer in buffers}
    if len(dtypes) > 1 or not dtypes <= set(_FLOATS):
        raise NotImplementedError(f"takes float32 or float16 throughout, not {' and '.join(sorted(dtypes))}")
    return _FLOATS[dtypes.pop()]


def broadcast_offset(shape: Sequence[int], full: Sequence[int]) -> str:
    """Returns a WGSL expression for the offset of element `i`, in a tensor of `shape` that is broadcast to `full`."""
    sizes = [1] * (len(full) - len(shape)) + list(shape)
    loops = merge_dims(full, [0 if size == 1 else math.prod(sizes[dim + 1 :]) for dim, size in enumerate(sizes)])
    terms = [
        f"i / {math.prod(loops.sizes[dim + 1 :])}u % {size}u * {step}u"
        for dim, (size, step) in enumerate(zip(loops.sizes, loops.strides[0], strict=True))
        if step
    ]
    return " + ".join(terms) or "0u"


def run_over_rows(template: str, bindings: dict[str, wgsl.Buffer], length: int, inner: int, **values: Any) -> None:
    """Runs a shader that includes rows.wgsl. A row of the binding `x` has `length` elements, `inner` apart."""
    if bindings["x"].size:
        rows = bindings["x"].size // length
        # Neighbouring threads read neighbouring memory: along a row if it is contiguous, else across rows.
        team = min(power_of_two(length), THREADS if inner == 1 else THREADS // min(power_of_two(inner), 32))
        shape = {"rows": rows, "length": length, "inner": inner, "team": team, "threads": THREADS}
        run_shader(template, bindings, ceil_div(rows, THREADS // team), "main", **shape, **values)
