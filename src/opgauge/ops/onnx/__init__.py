"""This package describes ONNX's operators. Scan needs only PyTorch, and the others need the `onnx` extra."""

from importlib.util import find_spec

from opgauge.cases.readers.webgpu.ports import SCAN
from opgauge.ops.onnx.scan import scan_operator
from opgauge.ops.operator import Operator
from opgauge.records.arguments import Arguments
from opgauge.records.errors import Unjudgeable, missing_extra


def onnx_operator(name: str, arguments: Arguments, device: str) -> Operator:
    if name == SCAN:
        return scan_operator(arguments, device)
    if find_spec("onnx") is None:
        raise Unjudgeable(missing_extra(name, "onnx"))
    from opgauge.ops.onnx.standard import standard_operator
    from opgauge.ops.onnx.web_calls import web_operator

    return web_operator(name, arguments, device, lambda call: standard_operator(name, call, device))
