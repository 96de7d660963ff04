"""What a call means: its baseline, its oracle, and the values that its arguments may hold."""

from dataclasses import replace

from opgauge.ops.aten import aten_operator
from opgauge.ops.defined import factory_of
from opgauge.ops.onnx import onnx_operator
from opgauge.ops.operator import Operator
from opgauge.ops.wgsl.formulas import with_builtin_error
from opgauge.records.arguments import ONNX_DOMAINS, Arguments


def find_operator(name: str, arguments: Arguments, device: str) -> Operator:
    """The operator as this case calls it on this device. Raises Unjudgeable where there is none."""
    if (factory := factory_of(name)) is not None:
        return factory(arguments)
    operator = (onnx_operator if name.startswith(ONNX_DOMAINS) else aten_operator)(name, arguments, device)
    fallback = operator.fallback and replace(operator.fallback, asked=arguments)
    operator = replace(operator, asked=arguments, fallback=fallback)
    return with_builtin_error(operator) if device == "webgpu" else operator
