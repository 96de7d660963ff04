"""This module chooses the oracle and the baseline for an ONNX operator.

The baseline is PyTorch's equivalent if there is one, and otherwise ONNX Runtime on a CPU. With neither, the oracle
stands in, and is not timed. WebGPU has the CPU's baseline, untimed, so that a case which is unfair there is unfair
here too.
"""

from dataclasses import replace
from typing import Any

import torch

from opgauge.cases.readers.onnx_schemas import constrained_inputs
from opgauge.ops.cost import plain_cost
from opgauge.ops.onnx.costs import COSTS
from opgauge.ops.onnx.equivalents import torch_equivalent
from opgauge.ops.onnx.node import Node
from opgauge.ops.onnx.oracles import oracle_for
from opgauge.ops.onnx.rules import rule_for
from opgauge.ops.onnx.session import onnxruntime_function
from opgauge.ops.operator import TORCH_DEVICES, Function, Operator
from opgauge.records.arguments import Arguments, Dtype
from opgauge.records.errors import Unjudgeable

_RANDOM = ("Bernoulli", "Multinomial", "Random")


def standard_operator(name: str, arguments: Arguments, device: str) -> Operator:
    node = Node(name, arguments)
    if _is_random(node):
        raise Unjudgeable(f"{name} draws random numbers, so it has no single right answer")
    equivalent = torch_equivalent(node)
    oracle = equivalent or oracle_for(node, torch.device("cuda" if device == "cuda" else "cpu"))
    onnxruntime = onnxruntime_function(node.models)
    without_stock = Operator(
        name=name,
        arguments=Arguments(node.inputs, node.attributes),
        parameters=node.parameters,
        defaults=node.defaults,
        baseline=_rounded(oracle, node),
        is_stock=False,
        second_opinion=None if equivalent else ("ONNX Runtime", onnxruntime),
        oracle=oracle,
        rule=rule_for(node.key),
        cost=COSTS.get(node.key, plain_cost),
        peers={"onnxruntime": onnxruntime},
        constrained=constrained_inputs(node.schema),
        defines_aliasing=False,
        spare_outputs=max(len(node.schema.outputs) - node.output_count, 0),
    )
    is_stock = device in TORCH_DEVICES
    if equivalent:
        return replace(without_stock, baseline=equivalent, is_stock=is_stock)
    if device != "cuda":
        stock = replace(without_stock, baseline=onnxruntime, is_stock=is_stock, is_pytorch=False, second_opinion=None)
        return replace(stock, fallback=without_stock)
    return without_stock


def _is_random(node: Node) -> bool:
    if node.op_type == "Dropout":
        _, ratio, training = [*node.inputs, None, None][:3]
        return training is not None and training.values != (0,) and not (ratio and ratio.values == (0,))
    return node.op_type.startswith(_RANDOM)


def _rounded(oracle: Function, node: Node) -> Function:
    """Rounds the oracle's outputs to their dtypes, to stand in for a baseline where there is no stock one."""

    def baseline(*tensors: torch.Tensor | None, **attributes: Any) -> list[torch.Tensor | None]:
        wide = [each.double() if each is not None and each.is_floating_point() else each for each in tensors]
        returned = oracle(*wide, **attributes)
        outputs = returned if isinstance(returned, list) else [returned]
        # Where ONNX infers no dtype, a floating-point output has the first input's.
        first = next((each.dtype for each in tensors if each is not None), torch.float32)
        pairs = zip(outputs, node.output_dtypes, strict=True)
        return [None if each is None else _narrowed(each, dtype, first) for each, dtype in pairs]

    return baseline


def _narrowed(output: torch.Tensor, dtype: Dtype | None, usual: torch.dtype) -> torch.Tensor:
    if dtype is None:
        return output.to(usual) if output.is_floating_point() else output
    is_quantised = output.is_floating_point() and not dtype.is_float
    return (output.round() if is_quantised else output).to(getattr(torch, dtype.torch_name))
