"""The connection to a WebGPU adapter, which also compiles shaders for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native.extras import set_instance_extras

from opgauge.records.errors import OpgaugeError, Unjudgeable
from opgauge.runtimes.webgpu.conform import (
    extensions,
    with_subgroup_elect,
    with_zeroed_workgroup_memory,
    without_subgroups_directive,
)
from opgauge.runtimes.webgpu.outline import Declaration, Outline

_NO_ADAPTER = (
    "no WebGPU adapter was found. Install your GPU's Vulkan driver and the Vulkan loader (libvulkan1). "
    "Without a GPU, lavapipe runs shaders on the CPU: apt install mesa-vulkan-drivers libvulkan1"
)
# The adapter feature that each name in a shader's `enable` directive needs.
_FEATURES = {
    "f16": "shader-f16",
    "subgroups": "subgroup",
    # Only browsers have these.
    "subgroup_size_control": "subgroup-size-control",
    "chromium_experimental_subgroup_matrix": "chromium-experimental-subgroup-matrix",
}


class ShaderError(Exception):
    """The error raised for a shader that does not compile, or does not fit the dispatch that uses it."""


@dataclass(frozen=True)
class Pipeline:
    """A compiled entry point of a shader, with the layouts of its bind groups."""

    compiled: Any
    layouts: list[Any]
    # The group and binding of each variable that the entry point uses.
    bindings: dict[str, tuple[int, int]]


@lru_cache(maxsize=1)
def _native_adapter() -> Any:
    # OpenGL is left out: it would stand in for a missing Vulkan driver, with other limits and speeds.
    set_instance_extras(backends=["Primary"])
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError):
        raise OpgaugeError(_NO_ADAPTER) from None


class Adapter:
    """The machine's fastest adapter, opened with its highest limits and with each optional feature that we use."""

    def __init__(self) -> None:
        adapter = _native_adapter()
        self.info: Mapping[str, Any] = adapter.info
        self.features = {*_FEATURES.values(), "timestamp-query"} & adapter.features
        self.limits: Mapping[str, int] = dict(adapter.limits)
        self.device = adapter.request_device_sync(required_features=list(self.features), required_limits=self.limits)
        self.pipeline = lru_cache(maxsize=256)(self._compile)

    @property
    def tick_s(self) -> float:
        """The length of a timestamp's unit, for which wgpu has no public call."""
        return float(_api.libf.wgpuQueueGetTimestampPeriod(self.device.queue._internal)) / 1e9

    def raise_if_lost(self) -> None:
        """Raises RuntimeError if the device is lost. wgpu cannot be asked, but a lost device refuses any buffer."""
        try:
            self.device.create_buffer(size=4, usage=wgpu.BufferUsage.STORAGE).destroy()
        except wgpu.GPUError as error:
            raise RuntimeError(f"the device is lost: {error}") from None

    def _compile(self, shader: str, entry: str, overrides: tuple[tuple[str, float], ...]) -> Pipeline:
        written = Outline(shader)
        for extension in extensions(written):
            if extension in _FEATURES and _FEATURES[extension] not in self.features:
                raise Unjudgeable(f"the shader enables {extension}, which {self.info['device']} lacks")
        outline = with_subgroup_elect(Outline(without_subgroups_directive(written)))
        try:
            # The shader is first compiled as it was written, so that an error quotes the author's own text.
            module = self.device.create_shader_module(code=outline.source)
            if entry not in outline.by_name or "compute" not in outline.by_name[entry].attributes:
                raise ShaderError(f"the shader has no @compute function named `{entry}`")
            if (zeroed := with_zeroed_workgroup_memory(outline, entry)) != outline.source:
                module = self.device.create_shader_module(code=zeroed)
            bound = [each for each in outline.variables_used_by(entry) if "binding" in each.attributes]
            bindings = {
                each.name: (_number(outline, each, "group"), _number(outline, each, "binding")) for each in bound
            }
            groups = range(max((group + 1 for group, _ in bindings.values()), default=0))
            layouts = [self._layout([each for each in bound if bindings[each.name][0] == i], bindings) for i in groups]
            compiled = self.device.create_compute_pipeline(
                layout=self.device.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": module, "entry_point": entry, "constants": dict(overrides)},
            )
        except (wgpu.GPUError, ValueError) as error:
            self.raise_if_lost()
            raise ShaderError(f"the shader does not compile: {str(error).strip()}") from None
        return Pipeline(compiled, layouts, bindings)

    def _layout(self, variables: list[Declaration], bindings: dict[str, tuple[int, int]]) -> Any:
        def kind(qualifiers: list[str]) -> str:
            return (
                "uniform"
                if "uniform" in qualifiers
                else "storage"
                if "read_write" in qualifiers
                else "read-only-storage"
            )

        entries = [
            {
                "binding": bindings[each.name][1],
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": kind(each.qualifiers)},
            }
            for each in variables
        ]
        return self.device.create_bind_group_layout(entries=entries)


def _number(outline: Outline, variable: Declaration, attribute: str) -> int:
    text = outline.text(variable.attributes[attribute]).rstrip(", ").rstrip("iu")
    if not text.isdecimal():
        raise ShaderError(f"@{attribute} of `{variable.name}` must be a plain number, not {text!r}")
    return int(text)
