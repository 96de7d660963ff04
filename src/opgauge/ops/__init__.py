"""What a call means: its baseline, its oracle, and the values that its arguments may hold."""

from opgauge.ops.aten import aten_operator
from opgauge.ops.onnx import onnx_operator
from opgauge.ops.operator import Operator


def find_operator(name: str) -> Operator:
    """Raises Unjudgeable where there is none."""
    return onnx_operator(name) if name.startswith("ai.onnx.") else aten_operator(name)
