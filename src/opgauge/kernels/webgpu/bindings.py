"""A pass's bindings: what each one stands for, its declaration in WGSL, and the bytes of a uniform."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgauge.kernels.webgpu.manifest import Binding, Field, Manifest, Pass, Variant
from opgauge.records.webgpu_dtypes import STORAGE

_FIELDS_IN_16_BYTES = 4
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


@dataclass(frozen=True)
class StorageBinding:
    """A variable that holds the port or the intermediate named `source`."""

    name: str
    source: str
    is_writable: bool
    element_type: str
    length: int | str | None


@dataclass(frozen=True)
class UniformBinding:
    """A variable that holds a struct of scalars."""

    name: str
    struct_name: str
    fields: Sequence[Field]


Resolved = StorageBinding | UniformBinding


def resolve_bindings(manifest: Manifest, variant: Variant, step: Pass) -> list[Resolved]:
    """The pass's bindings with their defaults filled in. Raises ValueError, with the cause."""
    resolved = []
    for entry in step.bindings:
        handle, binding = (entry, manifest.bindings.get(entry, Binding())) if isinstance(entry, str) else (None, entry)
        if (name := binding.name or handle or binding.arg or binding.scratch) is None:
            raise ValueError("a binding needs `name`, `arg` or `scratch`")
        resolved.append(_resolved(manifest, variant, name, binding))
    names = [each.name for each in resolved]
    if len(set(names)) < len(names):
        raise ValueError(f"it binds a name twice: {', '.join(names)}")
    stored = {each.name for each in resolved if isinstance(each, StorageBinding)}
    if unknown := [name for pair in step.view_alias for name in (pair.input, pair.output) if name not in stored]:
        raise ValueError(f"viewAlias names `{unknown[0]}`, which is none of its storage bindings")
    return resolved


def _resolved(manifest: Manifest, variant: Variant, name: str, binding: Binding) -> Resolved:
    if binding.struct is not None or binding.buffer == "uniform":
        if binding.struct is None or binding.buffer not in (None, "uniform"):
            raise ValueError(f"`{name}` must be a uniform and have a `struct`, or neither")
        return UniformBinding(name, binding.struct_name, binding.struct)
    intermediates = {each.id: each for each in variant.intermediates}
    source = binding.scratch or (name if name in intermediates else binding.arg or name)
    if source in intermediates:
        usual_type, is_writable = STORAGE[intermediates[source].dtype].scalar, True
    elif source in manifest.ports and not binding.scratch:
        dtype = manifest.ports[source].storage or manifest.ports[source].dtype
        usual_type, is_writable = STORAGE[dtype].scalar if dtype in STORAGE else f"${dtype}", source in manifest.outputs
    else:
        raise ValueError(f"it binds `{source}`, which is no input, output, intermediate or entry of `bindings`")
    is_writable = binding.buffer == "storage" if binding.buffer else is_writable
    return StorageBinding(name, source, is_writable, binding.element_type or usual_type, binding.length)


def declarations(bindings: Sequence[Resolved], derived: Mapping[str, Any]) -> str:
    """The WGSL that a template gets as `env.wgsl.resourceDeclarations`."""
    structs, variables = [], []
    for number, binding in enumerate(bindings):
        place = f"@group(0) @binding({number})"
        if isinstance(binding, UniformBinding):
            structs.append(_struct(binding))
            variables.append(f"{place} var<uniform> {binding.name}: {binding.struct_name};")
        else:
            element, length = (_referenced(each, derived) for each in (binding.element_type, binding.length))
            if not isinstance(element, str) or not (length is None or (type(length) is int and length > 0)):
                raise ValueError(f"`{binding.name}` needs a string for its elementType, and a length above 0")
            access, count = "read_write" if binding.is_writable else "read", f", {length}u" if length else ""
            variables.append(f"{place} var<storage, {access}> {binding.name}: array<{element}{count}>;")
    return "\n".join([*dict.fromkeys(structs), *variables])


def _struct(binding: UniformBinding) -> str:
    members = {each.name: str(each.type) for each in binding.fields}
    spare = (f"_pad{number}" for number in range(len(members) + _FIELDS_IN_16_BYTES))
    while len(members) % _FIELDS_IN_16_BYTES:
        members.setdefault(next(spare), "u32")
    return f"struct {binding.struct_name} {{ {', '.join(f'{name}: {kind}' for name, kind in members.items())} }};"


def _referenced(value: Any, derived: Mapping[str, Any]) -> Any:
    if not (isinstance(value, str) and value.startswith("$")):
        return value
    if derived.get(value[1:]) is None:
        raise ValueError(f"a binding refers to `{value}`, which is no derived value or type variable")
    return derived[value[1:]]


def uniform_bytes(binding: UniformBinding, values: Sequence[Any]) -> bytes:
    """The struct with these values of its fields. Raises ValueError for one that its type cannot hold."""
    packed = b""
    for member, value in zip(binding.fields, values, strict=True):
        try:
            if type(value) not in (int, float) or math.isnan(value):
                raise struct.error
            if member.type == "f32" and abs(value) >= _FLOAT32_OVERFLOW:
                value = math.copysign(math.inf, value)
            packed += struct.pack({"u32": "<I", "i32": "<i", "f32": "<f"}[member.type], value)
        except struct.error:
            shown = value if isinstance(value, int | float) else "not a number"
            raise ValueError(f"`{binding.name}.{member.name}` is {shown}, which is no {member.type}") from None
    return packed + bytes(-len(packed) % 16)
