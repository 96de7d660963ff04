"""This module writes the manifest of a new WebGPU package, from its operator's schema and its cases."""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy
from onnx import TensorProto, defs, helper

from opgauge.cases.readers.onnx_schemas import constrained_inputs, find_schema
from opgauge.cases.readers.webgpu.ports import SCAN
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import OPSET, OUTPUT_COUNT, TensorSpec
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.webgpu_dtypes import STORAGE
from opgauge.scaffold import patterns
from opgauge.scaffold.signature import data_first

SHADER_FILE = "main.wgsl.jinja"
# A plan depends on these inputs' values, so a package takes them from the host.
_HOST_LIST, _HOST_NUMBERS = "axes", ("axis", "k")
_SIZE = re.compile(r"(?P<buffer>\w+)\.(?:size|shape\[(?P<axis>-?\d)\])")
_FLOATS = ("float32", "float16")
_SCHEMA_TYPES = {f"tensor({TensorProto.DataType.Name(each.onnx_code).lower()})": name for name, each in STORAGE.items()}
_Option = defs.OpSchema.FormalParameterOption
_Formal = defs.OpSchema.FormalParameter


class _Port(NamedTuple):
    """One of ONNX's inputs or outputs, or one member of a list of them."""

    name: str
    # A type variable, or a type such as `tensor(int64)`.
    type: str
    is_optional: bool


class NewManifest:
    """The manifest for one operator. `inputs` and `outputs` name what is at each of ONNX's positions."""

    def __init__(self, op: str, cases: list[Case]) -> None:
        self._op, self._schema = op, _schema_of(op)
        self._calls = [parse_arguments(case.args) for case in cases]
        most_outputs = max(call.keyword.get(OUTPUT_COUNT, call.keyword.get("num_outputs", 1)) for call in self._calls)
        self._inputs = _ports(self._schema.inputs, max(len(call.positional) for call in self._calls))
        self._outputs = _ports(self._schema.outputs, most_outputs)
        self.inputs, self.outputs = ([port.name for port in side] for side in (self._inputs, self._outputs))
        integers = [port for port in self._inputs if port.name in constrained_inputs(self._schema)]
        self._numbers = [port for port in integers if port.name.lower() in _HOST_NUMBERS]
        self._tensors = [port for port in self._inputs if port not in self._numbers and port.name != _HOST_LIST]
        ranked = data_first(dict(zip(self._inputs, self._calls[0].positional, strict=False)))
        operands = [port for port in ranked if port in self._tensors]
        self.pattern = patterns.pattern_for(op, len(operands))
        operands = sorted(operands[: len(self.pattern.operands)], key=self._inputs.index)
        self._result = self._outputs[1 if op == SCAN else 0]
        self._bound = dict(zip(self.pattern.operands, operands, strict=True)) | {"result": self._result}

    def as_json(self) -> dict[str, Any]:
        domain, _, name = self._op.rpartition(".")
        inputs, outputs = self._declared(self._tensors, is_input=True), self._declared(self._outputs, is_input=False)
        if shape := self._result_shape():
            outputs[self._result.name]["shape"] = shape
        variables = [port["dtype"] for port in (inputs | outputs).values() if port["dtype"] not in STORAGE]
        stored = outputs[self._result.name].get("storage") or outputs[self._result.name]["dtype"]
        manifest = {
            "domain": domain,
            "name": name,
            "conformance": "internal-lowering" if self._op == SCAN else None,
            "sinceVersion": self._schema.since_version,
            "inputs": inputs,
            "outputs": outputs,
            "args": {port.name.lower(): {"kind": "i32", "required": not port.is_optional} for port in self._numbers},
            "attributes": self._attributes(),
            "typeConstraints": {variable: self._dtypes(variable) for variable in variables},
            "derive": {
                "$comment": "The package declines every call until `isWritten` is true.",
                "isWritten": False,
                "resultType": f"'{STORAGE[stored].scalar}'" if stored in STORAGE else f"dtypes.{stored}",
            },
            "when": ["isWritten", *self._needs()],
            "variants": [self._variant()],
        }
        return {key: value for key, value in manifest.items() if value or key == "inputs"}

    def _needs(self) -> list[str]:
        """The clauses that rule out the calls on which the pattern's shader could not run."""
        needs = [f"present.{port.name}" for port in self._bound.values() if port.is_optional]
        ranks: dict[str, int] = {}
        for buffer, axis in _SIZE.findall(" ".join(self.pattern.sizes.values())):
            if axis:
                ranks[buffer] = max(ranks.get(buffer, 0), int(axis) + 1, -int(axis))
        needs += [f"ranks.{self._bound[buffer].name} >= {rank}" for buffer, rank in ranks.items()]
        halves = (port.type for port in self._bound.values() if port.type not in _SCHEMA_TYPES)
        return needs + [f"f16Ok(dtypes.{each})" for each in dict.fromkeys(halves) if "float16" in self._dtypes(each)]

    def _variant(self) -> dict[str, Any]:
        sizes = self.pattern.sizes
        bindings: list[Any] = [{"name": name, "arg": port.name} for name, port in self._bound.items()]
        bindings.append({"name": "params", "struct": [{"name": size, "type": "u32", "value": size} for size in sizes]})
        dispatch = {"workgroups": self.pattern.workgroups}
        return {
            "id": self.pattern.name,
            "derive": {size: self._expression(formula) for size, formula in sizes.items()},
            "passes": [{"id": "main", "shader": SHADER_FILE, "bindings": bindings, "dispatch": dispatch}],
        }

    def _expression(self, formula: str) -> str:
        """A pattern's formula, as a manifest spells it."""

        def shape(found: re.Match[str]) -> str:
            own = f"shapes.{self._bound[found['buffer']].name}"
            return f"numel({own})" if found["axis"] is None else f"dim({own}, {found['axis']})"

        return _SIZE.sub(shape, formula)

    def _result_shape(self) -> str | None:
        """An expression for the shape, where one holds for every call. Otherwise the caller has to give it."""
        if self.pattern in (patterns.ELEMENTWISE, patterns.NORMALISATION, patterns.SCAN):
            # A variadic operator, such as Sum, gets such a pattern too if its first case has one input.
            is_variadic = self._schema.inputs[-1].option == _Option.Variadic
            return None if is_variadic else f"shapes.{self._bound['a'].name}"
        if self.pattern == patterns.BROADCAST and not any(port.is_optional for port in self._inputs):
            return reduce("broadcastShape({}, {})".format, (f"shapes.{name}" for name in self.inputs))
        if self._schema.name in ("MatMul", "MatMulInteger"):
            return "matmulShape(shapes.A, shapes.B)"
        return None

    def _declared(self, ports: list[_Port], *, is_input: bool) -> dict[str, dict[str, Any]]:
        declared: dict[str, dict[str, Any]] = {}
        for port in ports:
            if not (dtypes := self._dtypes(port.type)):
                if port.is_optional:
                    continue
                raise OpgaugeError(f"{self._op}: a package has no dtype for `{port.name}`")
            own = declared[port.name] = {"dtype": _SCHEMA_TYPES.get(port.type, port.type)}
            if dtypes == ["int64"]:
                # WGSL has no arithmetic on 64 bits.
                own |= {"storage": "int32"} | ({"narrowing": "checked"} if is_input else {})
            if port.is_optional:
                own["optional"] = True
        return declared

    def _dtypes(self, variable: str) -> list[str]:
        """The floats that ONNX allows and the integers that the cases have, or else all that it allows."""
        types = {each.type_param_str: each.allowed_type_strs for each in self._schema.type_constraints}
        allowed = [name for text, name in _SCHEMA_TYPES.items() if text in types.get(variable, [variable])]
        seen = {
            spec.dtype.torch_name
            for call in self._calls
            for port, spec in zip(self._inputs, call.positional, strict=False)
            if port.type == variable and isinstance(spec, TensorSpec)
        }
        if allowed == ["int64"] or ("int64" in allowed and seen == {"int64"}):
            return ["int64"]
        narrow = [name for name in allowed if name != "int64"]
        return [name for name in narrow if name in (*_FLOATS, *seen)] if _FLOATS[0] in narrow else narrow

    def _attributes(self) -> dict[str, Any]:
        """The schema's, and those that the cases have from an older opset or in place of an input."""
        attributes: dict[str, Any] = {name: {} for call in self._calls for name in call.keyword}
        attributes |= {name: {"default": []} for name in self.inputs if name == _HOST_LIST}
        attributes |= {name: _default(each) for name, each in self._schema.attributes.items()}
        as_arguments = {port.name.lower() for port in self._numbers}
        return {name: attributes[name] for name in sorted(attributes.keys() - {OPSET, OUTPUT_COUNT, *as_arguments})}


def _schema_of(op: str) -> defs.OpSchema:
    if op == SCAN:
        return defs.OpSchema(
            "Scan",
            "",
            defs.get_schema("Scan").since_version,
            inputs=[_Formal("initial_state", "T"), _Formal("scan_input", "T")],
            outputs=[_Formal("final_state", "T"), _Formal("scan_output", "T")],
            type_constraints=[("T", ["tensor(float)", "tensor(float16)"], "")],
            attributes=[defs.OpSchema.Attribute("reverse", helper.make_attribute("reverse", 0))],
        )
    if (schema := find_schema(op)) is None:
        raise OpgaugeError(f"{op} is no ONNX operator, so it cannot have a WebGPU package")
    return schema


def _ports(formals: Sequence[Any], count: int) -> list[_Port]:
    """A list of any length becomes as many ports as the cases need."""
    ports: list[_Port] = []
    for formal in formals:
        if formal.option == _Option.Variadic:
            ports += [_Port(f"{formal.name}_{at}", formal.type_str, at > 0) for at in range(max(count - len(ports), 1))]
        else:
            ports.append(_Port(formal.name, formal.type_str, formal.option == _Option.Optional))
    return ports


def _default(attribute: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, float):
            # The shortest decimal that is the same float32.
            return float(str(numpy.float32(value)))
        return value.decode() if isinstance(value, bytes) else value

    has_default = attribute.default_value.type and attribute.type != defs.OpSchema.AttrType.TENSOR
    return {"default": plain(helper.get_attribute_value(attribute.default_value))} if has_default else {}
