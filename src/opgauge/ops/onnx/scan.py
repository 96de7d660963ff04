"""The operator Scan as Hugging Face's WebGPU kernels define it: a prefix sum, with no body graph."""

from typing import Any

import torch

from opgauge.cases.readers.webgpu.ports import SCAN
from opgauge.ops.onnx.session import onnxruntime_function
from opgauge.ops.operator import TORCH_DEVICES, Operator
from opgauge.ops.rule import Accuracy, Rule
from opgauge.records.arguments import Arguments


def scan(initial_state: torch.Tensor, scan_input: torch.Tensor, reverse: int = 0) -> tuple[torch.Tensor, ...]:
    if scan_input.shape[0] == 0:
        return initial_state.clone(), scan_input.clone()
    if reverse:
        output = scan_input.flip(0).cumsum(0, dtype=scan_input.dtype).flip(0) + initial_state
        return output[0], output
    output = scan_input.cumsum(0, dtype=scan_input.dtype) + initial_state
    return output[-1], output


def scan_operator(arguments: Arguments, device: str) -> Operator:
    def models() -> list[Any]:
        # Only this peer needs the onnx extra.
        from opgauge.ops.onnx.node import scan_model

        return [scan_model(arguments)]

    return Operator(
        name=SCAN,
        arguments=arguments,
        parameters=("initial_state", "scan_input", "reverse"),
        defaults={"reverse": 0},
        types={"reverse": "flag"},
        keyword_only=frozenset({"reverse"}),
        fit=lambda a: {"initial_state": a.scan_input.shape[1:]},
        baseline=scan,
        is_stock=device in TORCH_DEVICES,
        oracle=scan,
        rule=Rule(accuracy=Accuracy.SUM, takes_any_strides=False),
        peers={"onnxruntime": onnxruntime_function(models)},
        defines_aliasing=False,
    )
