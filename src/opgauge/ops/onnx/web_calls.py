"""This module lets an ONNX operator take a call as WebGPU packages spell it.

WGSL has no 64-bit integers, so their shapes and indices have 32 bits. They also take some of ONNX's inputs from the
host, as keywords: `axes` for a reduction, or `k` for TopK. The kernel gets the call as it is spelled, and the oracle
and the baseline get ONNX's form of it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from onnx import defs

from opgauge.cases.readers.onnx_schemas import find_schema
from opgauge.ops.operator import TORCH_DEVICES, Function, Operator
from opgauge.records.argument_text import tensor_spec
from opgauge.records.arguments import OPSET, Arguments, Dtype, TensorSpec
from opgauge.records.errors import Unjudgeable

_TYPES = {Dtype.i64: "tensor(int64)", Dtype.i32: "tensor(int32)", Dtype.u32: "tensor(uint32)"}
# ONNX wants these as vectors, although they hold one number.
_VECTORS = ("K", "axes")


def web_operator(name: str, call: Arguments, device: str, standard: Callable[[Arguments], Operator]) -> Operator:
    """`standard` makes the operator for a call in ONNX's own form."""
    if OPSET in call.keyword or (schema := find_schema(name)) is None:
        return standard(call)
    inputs, keywords = _standard_inputs(schema, call)
    if inputs == call.positional:
        return standard(call)
    operator = standard(Arguments(inputs, {key: each for key, each in call.keyword.items() if key not in keywords}))
    place = torch.device(device if device in TORCH_DEVICES else "cpu")
    constants = {
        at: torch.tensor(inputs[at].values, dtype=_torch_dtype(inputs[at]), device=place).view(inputs[at].shape)
        for at in keywords.values()
    }

    def adapted(function: Function) -> Function:
        def run(*tensors: torch.Tensor | None, **attributes: Any) -> Any:
            given = dict(enumerate(tensors)) | constants
            ordered = (_as_input(given.get(at), spec) for at, spec in enumerate(inputs))
            return function(*ordered, **{key: each for key, each in attributes.items() if key not in keywords})

        return run

    def respelled(operator: Operator) -> Operator:
        opinion = operator.second_opinion
        return replace(
            operator,
            arguments=Arguments(call.positional, operator.arguments.keyword | {k: call.keyword[k] for k in keywords}),
            defaults={**operator.defaults, **{operator.parameters[at]: None for at in keywords.values()}},
            baseline=adapted(operator.baseline),
            oracle=adapted(operator.oracle),
            second_opinion=opinion and (opinion[0], adapted(opinion[1])),
            peers={peer: adapted(function) for peer, function in operator.peers.items()},
            fallback=operator.fallback and respelled(operator.fallback),
        )

    return respelled(operator)


def _standard_inputs(schema: defs.OpSchema, call: Arguments) -> tuple[list[Any], dict[str, int]]:
    """Returns the inputs as ONNX takes them, and the position of each keyword that has become one."""
    allowed = {each.type_param_str: set(each.allowed_type_strs) for each in schema.type_constraints}
    by_spelling = {_plain(key): key for key in call.keyword if key not in schema.attributes}
    inputs, keywords = list(call.positional), {}
    for at, formal in enumerate(schema.inputs):
        types = allowed.get(formal.type_str, {formal.type_str})
        # An input that can hold only such integers is a shape, an axis or an index.
        whole = next(dtype for dtype in _TYPES if _TYPES[dtype] in types) if types <= {*_TYPES.values()} else None
        spec = inputs[at] if at < len(inputs) else None
        if spec is None and (key := by_spelling.get(_plain(formal.name))) is not None:
            inputs += [None] * (at + 1 - len(inputs))
            is_like_first = formal.type_str == schema.inputs[0].type_str and isinstance(inputs[0], TensorSpec)
            dtype = whole or (inputs[0].dtype if is_like_first else Dtype.f32)
            inputs[at], keywords[key] = _constant(formal.name, call.keyword[key], dtype), at
        elif whole and isinstance(spec, TensorSpec) and spec.dtype in _TYPES and _TYPES[spec.dtype] not in types:
            inputs[at] = structs.replace(spec, dtype=whole)
    return inputs, keywords


def _constant(name: str, value: Any, dtype: Dtype) -> TensorSpec:
    values = value if isinstance(value, list) else [value]
    try:
        return tensor_spec([len(values)] if isinstance(value, list) or name in _VECTORS else [], dtype, values=values)
    except ValueError as error:
        raise Unjudgeable(f"`{name}` is not valid: {error}") from None


def _as_input(tensor: torch.Tensor | None, spec: TensorSpec | None) -> torch.Tensor | None:
    return tensor if tensor is None or spec is None or spec.dtype not in _TYPES else tensor.to(_torch_dtype(spec))


def _torch_dtype(spec: TensorSpec) -> torch.dtype:
    found: torch.dtype = getattr(torch, spec.dtype.torch_name)
    return found


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
