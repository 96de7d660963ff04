"""A WebGPU device as a browser describes it, which is what a package chooses its variant by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# What every WebGPU device has. Hugging Face's loader asks for more only of the first six.
LEAST_LIMITS = {
    "maxBufferSize": 2**28,
    "maxStorageBufferBindingSize": 2**27,
    "maxStorageBuffersPerShaderStage": 8,
    "maxComputeWorkgroupStorageSize": 16384,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupSizeY": 256,
    "maxComputeWorkgroupSizeZ": 64,
    "maxComputeWorkgroupsPerDimension": 65535,
    "maxBindGroups": 4,
    "maxBindingsPerBindGroup": 1000,
    "maxUniformBuffersPerShaderStage": 12,
    "maxUniformBufferBindingSize": 65536,
    "minStorageBufferOffsetAlignment": 256,
    "minUniformBufferOffsetAlignment": 256,
    "maxImmediateSize": 0,
}
RAISED_LIMITS = tuple(LEAST_LIMITS)[:6]


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device's abilities, under the names of the WebGPU standard. By default it is the least that there can be."""

    features: frozenset[str] = frozenset()
    language_features: frozenset[str] = frozenset()
    limits: Mapping[str, int] = field(default_factory=lambda: LEAST_LIMITS)
    # `vendor`, `architecture` and `isFallbackAdapter`, and with subgroups `subgroupMinSize` and `subgroupMaxSize`.
    adapter_info: Mapping[str, Any] = field(
        default_factory=lambda: {"vendor": "", "architecture": "", "isFallbackAdapter": False}
    )
