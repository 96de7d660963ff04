"""This module reads the nodes of an execution trace, which PyTorch's `ExecutionTraceObserver` writes."""

import re
from array import array
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from opgauge.cases.merging.rows import operator_name
from opgauge.cases.readers.profiles.calls import Call, CallTable, Missing, Profile, dtype_of, tensor_of

_ITEM_TYPE = re.compile(r"Tensor\((?:[^()]|\([^()]*\))*\)|\w+")
_NUMBERS = {"Int": int, "SymInt": int, "Double": float, "Bool": bool}


def read_nodes(nodes: Iterable[Any]) -> Profile:
    table, ids, parent_ids = CallTable(), array("q"), array("q")
    for node in nodes:
        inputs = node["inputs"]
        if isinstance(inputs, dict):
            schema = next((each["value"] for each in node["attrs"] if each["name"] == "op_schema"), "")
            parent = node["ctrl_deps"]
        else:
            # This is the layout of schema 1.0.1.
            schema, parent = node.get("op_schema", ""), node["parent"]
            inputs = {"values": inputs, "types": node["input_types"], "shapes": node["input_shapes"]}
        if node["name"].startswith("aten::"):
            values = list(map(_without_identity, inputs["types"], inputs["values"]))
            fields = schema.partition("(")[0], inputs["types"], values, inputs["shapes"], inputs.get("strides")
            table.add(msgspec.msgpack.encode((node["name"], *fields)))
        else:
            table.add(msgspec.msgpack.encode((node["name"],)))
        ids.append(node["id"])
        parent_ids.append(parent)
    # A node gets its id when it starts, and is written when it ends.
    order = np.argsort(ids)
    sorted_ids, wanted = np.asarray(ids)[order], np.asarray(parent_ids)[order]
    found = np.searchsorted(sorted_ids, wanted)
    is_there = (found < np.arange(len(found))) & (sorted_ids.take(found, mode="clip") == wanted)
    calls = [_call(*msgspec.msgpack.decode(each)) for each in table.indices]
    uses_a_gpu = any(b"cuda:" in each for each in table.indices)
    return Profile(calls, np.asarray(table.events)[order].data, np.where(is_there, found, -1).data, uses_a_gpu)


def _without_identity(kind: str, value: Any) -> Any:
    """A tensor's value is its id, its storage's id, its offset, its sizes and its device. Only the last is kept."""
    if kind.startswith("Tensor"):
        return value[-1]
    if kind.startswith("GenericList") and "Tensor" in kind:
        return [each[-1] if type(each) is list else each for each in value]
    return value


def _call(
    name: str, overload: str = "", types: Any = None, values: Any = (), shapes: Any = (), strides: Any = None
) -> Call:
    if types is None:
        return Call(name, None)
    return Call(name, _values(types, values, shapes, strides), operator_name(overload) if overload else None)


def _values(types: list[str], values: Any, shapes: Any, strides: Any) -> list[Any]:
    return [_value(*each) for each in zip(types, values, shapes, strides or [None] * len(types), strict=True)]


def _value(kind: str, value: Any, shape: Any, stride: Any) -> Any:
    if kind.startswith("GenericList["):
        types = _ITEM_TYPE.findall(kind.removeprefix("GenericList"))
        return _values(types, value, shape, stride) if len(types) == len(value) == len(shape) else Missing.VALUE
    if kind.startswith("Tensor(") and (dtype := dtype_of(kind[len("Tensor(") : -1])):
        return tensor_of(shape, dtype, stride, may_be_on_host=value == "cpu")
    if kind in ("None", "Generator") or kind.startswith("Tensor(nullptr"):
        return None
    if kind in _NUMBERS:
        return _NUMBERS[kind](value)
    return str(value) if kind in ("String", "Device") else Missing.VALUE
