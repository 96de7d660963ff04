"""Generated calls of ONNX's operators, on which the oracle is compared with ONNX Runtime.

`benchmarks/onnx_agreement.py` compares many of them, and `test_onnx_oracles.py` a few.
"""

from dataclasses import replace

import torch
from onnx import defs

from onnx_calls import contrib, standard  # noqa: F401
from onnx_calls.draw import GENERATORS, Draw
from opgauge.cases.readers.onnx_schemas import find_schema
from opgauge.judge.accuracy.compare import measure_error
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.reference.reference import Effects, make_reference
from opgauge.judge.reference.second_opinion import check_second_opinion
from opgauge.ops import find_operator
from opgauge.ops.onnx.node import OLDEST_RUNTIME_OPSET, Node
from opgauge.records.arguments import CONTRIB
from opgauge.records.errors import Unjudgeable

NEAR = 1e-4
OPERATORS = sorted(op for op in GENERATORS if find_schema(op))


def versions(op):
    """Returns the operator's schemas, from the oldest that ONNX Runtime supports."""
    opsets = [None] if op.startswith(CONTRIB) else range(OLDEST_RUNTIME_OPSET, defs.onnx_opset_version() + 1)
    found = filter(None, (find_schema(op, opset) for opset in opsets))
    return list({schema.since_version: schema for schema in found}.values())


def generated_calls(op, count, seed):
    """Yields the arguments of `count` calls, which take the operator's versions in turn."""
    schemas = versions(op)
    for number in range(count):
        yield GENERATORS[op](Draw(schemas[number % len(schemas)], f"{seed} {op} {number}"))


def compare(op, arguments):
    """Returns one of these verdicts, and its details.

    agrees      ONNX Runtime is within the error bound.
    imprecise   It is outside the bound, but within NEAR of the oracle.
    differs     It is further from the oracle than that.
    refused     ONNX or ONNX Runtime does not take the call.
    no oracle   ONNX Runtime takes it, and the oracle does not.
    """
    try:
        Node(op, arguments)
    except Unjudgeable as reason:
        return "refused", str(reason)
    try:
        operator = find_operator(op, arguments, "cpu")
        inputs = Inputs(operator, 0, torch.device("cpu"))
    except Unjudgeable as reason:
        return "no oracle", str(reason)
    try:
        call = inputs.copy()
        outputs = Effects.of(call, call.run(operator.peers["onnxruntime"])).comparable(operator)
    except Exception as error:
        return "refused", str(error)
    try:
        reference = make_reference(replace(operator, second_opinion=("it", operator.peers["onnxruntime"])), inputs)
    except Unjudgeable as reason:
        return "no oracle", str(reason)
    try:
        check_second_opinion(reference)
    except Unjudgeable as reason:
        return "differs", str(reason).partition(": ")[2]
    for position, target in reference.outputs.items():
        if outputs[position].dtype != (dtype := reference.baseline.outputs[position].dtype):
            return "differs", f"{target.label} is {outputs[position].dtype} against the oracle's {dtype}"
        if not (error := measure_error(outputs[position], target)).is_within_bound:
            is_near = torch.allclose(outputs[position].double(), target.oracle.double(), NEAR, NEAR)
            return "imprecise" if is_near else "differs", f"{target.label} is off by {error.factor:.3g} allowances"
    return "agrees", ""
