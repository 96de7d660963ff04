"""The oracles of ONNX's operators, which compute in float64.

Most standard operators use ONNX's reference implementation. The functions in this package stand in where that is wrong
or slow, and they are all that the contrib operators have. Each takes the inputs by position and the attributes by
keyword, under the schema's names. It may also ask for the node's `opset`, and for the number of its `outputs`.
"""

import inspect
import sys
from typing import Any

import torch

from opgauge.ops.onnx.node import Node
from opgauge.ops.onnx.oracles import (
    activations,
    attention,
    norms,
    products,
    quantised,
    recurrent,
    requantised,
    sampling,
    selection,
    windows,
)
from opgauge.ops.onnx.oracles.reference import reference_oracle
from opgauge.ops.operator import Function
from opgauge.records.errors import Unjudgeable

_MODULES = (activations, attention, norms, products, quantised, recurrent, requantised, sampling, selection, windows)
ORACLES: dict[str, Function] = {name: each for module in _MODULES for name, each in module.ORACLES.items()}


def oracle_for(node: Node, device: torch.device) -> Function:
    """Makes a function that takes the node's inputs, with floats in float64, and returns a list of its outputs."""
    if (function := ORACLES.get(node.key)) is None:
        if node.is_contrib:
            raise Unjudgeable(f"opgauge has no oracle for {node.key}")
        return reference_oracle(node, device)
    if (feature := _lacking(function, node)) is None:
        return bound_to(function, node)
    if node.is_contrib:
        raise Unjudgeable(f"the oracle for {node.key} does not cover `{feature}`")
    return reference_oracle(node, device)


def bound_to(function: Function, node: Node) -> Function:
    """Gives a function the node's attributes that it names, and keeps the outputs that the node has."""
    parameters = inspect.signature(function).parameters
    known = {"opset": node.schema.since_version, "outputs": node.output_count} | node.defaults | node.attributes
    options = {name: known[name] for name in parameters if known.get(name) is not None}
    count = _input_count(function)

    def oracle(*tensors: torch.Tensor | None, **_: Any) -> list[torch.Tensor | None]:
        returned = function(*tensors[:count], **options)
        outputs = [returned] if isinstance(returned, torch.Tensor) else list(returned)
        if len(outputs) < node.output_count:
            raise NotImplementedError(f"it does not cover output {len(outputs)}")
        return [each if name else None for name, each in zip(node.output_names, outputs, strict=False)]

    return oracle


def _lacking(function: Function, node: Node) -> str | None:
    """Names an input or an attribute that the node uses and the function would ignore."""
    parameters, count = inspect.signature(function).parameters, _input_count(function)
    inputs = (name for name, spec in zip(node.parameters[count:], node.inputs[count:], strict=False) if spec)
    attributes = (
        name
        for name, value in node.attributes.items()
        if name not in parameters and value != (node.defaults[name] or 0)
    )
    return next(inputs, None) or next(attributes, None)


def _input_count(function: Function) -> int:
    kinds = [each.kind for each in inspect.signature(function).parameters.values()]
    return (
        sys.maxsize
        if inspect.Parameter.VAR_POSITIONAL in kinds
        else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    )
