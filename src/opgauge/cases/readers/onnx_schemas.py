"""This module finds an operator's schema, which names its inputs, outputs and attributes.

The onnx package has the standard operators'. Those of the contrib operators, which ONNX Runtime has added, come from
ONNX Runtime in the same form.
"""

from functools import cache
from typing import Any

from onnx import AttributeProto, defs

from opgauge.records.arguments import CONTRIB, STANDARD

# Inputs that may be of any dtype, but describe the call rather than hold its data.
_DESCRIPTIVE = frozenset({"depth", "scales", "start", "limit", "delta"})


def find_schema(op: str, opset: int | None = None) -> defs.OpSchema | None:
    """Returns the schema of `ai.onnx.NAME` or `com.microsoft.NAME` at an opset, which by default is the newest."""
    prefix, _, name = op.rpartition(".")
    if f"{prefix}." == STANDARD and defs.has(name):
        try:
            return defs.get_schema(name, defs.onnx_opset_version() if opset is None else opset)
        except (defs.SchemaError, TypeError):
            return None
    return _contrib_schema(name, f"{prefix}.") if f"{prefix}." in (STANDARD, CONTRIB) else None


def is_contrib(schema: defs.OpSchema) -> bool:
    """ONNX Runtime has put a few operators of its own in the standard domain, such as SimplifiedLayerNormalization."""
    return bool(schema.domain) or not defs.has(schema.name)


def constrained_inputs(schema: defs.OpSchema) -> frozenset[str]:
    """Returns the names of the inputs that cannot hold just any values: shapes, axes, counts and indices."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return frozenset(
        formal.name
        for formal in schema.inputs
        if set(allowed.get(formal.type_str, [formal.type_str])) <= {"tensor(int32)", "tensor(int64)"}
        or (formal.name in _DESCRIPTIVE and not is_contrib(schema))
    )


@cache
def _contrib_schema(name: str, prefix: str) -> defs.OpSchema | None:
    known = _runtime_schemas()
    found = (known.get(("com.microsoft", name)) if prefix == CONTRIB else None) or known.get(("", name))
    if found is None or (not found.domain and defs.has(name)):
        return None
    return defs.OpSchema(
        name,
        found.domain,
        found.since_version,
        inputs=list(map(_formal, found.inputs)),
        outputs=list(map(_formal, found.outputs)),
        type_constraints=[(each.type_param_str, each.allowed_type_strs, "") for each in found.type_constraints],
        attributes=list(map(_attribute, found.attributes.values())),
    )


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(each.domain, each.name): each for each in get_all_operator_schema()}


def _formal(port: Any) -> defs.OpSchema.FormalParameter:
    option = getattr(defs.OpSchema.FormalParameterOption, port.option.name)
    return defs.OpSchema.FormalParameter(port.name, port.typeStr, param_option=option)


def _attribute(attribute: Any) -> defs.OpSchema.Attribute:
    default = AttributeProto.FromString(attribute._default_value)
    if default.type:
        return defs.OpSchema.Attribute(attribute.name, default)
    kind = getattr(defs.OpSchema.AttrType, attribute.type.name)
    return defs.OpSchema.Attribute(attribute.name, kind, required=attribute.required)
