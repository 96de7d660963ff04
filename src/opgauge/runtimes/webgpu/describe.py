"""This module describes an adapter as a browser would. It asks the adapter what wgpu does not report truly."""

import re
from collections.abc import Iterator
from typing import Any

import wgpu

from opgauge import wgsl
from opgauge.runtimes.webgpu.adapter import Adapter
from opgauge.runtimes.webgpu.program import Program
from opgauge.wgsl._device import LEAST_LIMITS, RAISED_LIMITS, Device
from opgauge.wgsl._plan import Plan

_LANGUAGE_FEATURES = (
    "packed_4x8_integer_dot_product",
    "pointer_composite_access",
    "readonly_and_readwrite_storage_textures",
    "subgroup_id",
    "subgroup_uniformity",
    "uniform_buffer_standard_layout",
    "unrestricted_pointer_parameters",
)
# A driver may choose the size of a subgroup by the size of the workgroup.
_PROBED_WORKGROUPS = (32, 256)
_SUBGROUP_SIZE = """
@group(0) @binding(0) var<storage, read_write> size: u32;
@compute @workgroup_size(%d)
fn main(@builtin(subgroup_size) lanes: u32) { size = lanes; }
"""


def describe(adapter: Adapter) -> Device:
    info: dict[str, Any] = {name: adapter.info[name].lower() for name in ("vendor", "architecture")}
    info["isFallbackAdapter"] = adapter.info["adapter_type"] == "CPU"
    if "subgroup" in adapter.features:
        sizes = list(_subgroup_sizes(adapter))
        info |= {"subgroupMinSize": min(sizes), "subgroupMaxSize": max(sizes)}
    raised = {name: adapter.limits[re.sub("(?=[A-Z])", "-", name).lower()] for name in RAISED_LIMITS}
    return Device(
        features=frozenset("subgroups" if name == "subgroup" else name for name in adapter.features),
        language_features=frozenset(name for name in _LANGUAGE_FEATURES if _compiles(adapter, f"requires {name};")),
        limits=LEAST_LIMITS | raised,
        adapter_info=info,
    )


def _subgroup_sizes(adapter: Adapter) -> Iterator[int]:
    """wgpu reports 4 and 128 for every adapter."""
    for threads in _PROBED_WORKGROUPS:
        plan = Plan(adapter.limits)
        with plan.recording():
            size = wgsl.empty([1], "uint32")
            wgsl.dispatch(_SUBGROUP_SIZE % threads, {"size": size}, workgroups=1)
        program = Program(adapter, plan, 0, lambda _: None)
        program()
        yield program.download(size).cast("I")[0]


def _compiles(adapter: Adapter, shader: str) -> bool:
    try:
        adapter.device.create_shader_module(code=shader)
    except wgpu.GPUError:
        return False
    return True
