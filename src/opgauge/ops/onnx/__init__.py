"""ONNX's operators. The baseline is the PyTorch equivalent on the same device."""

import torch

from opgauge.model.errors import Unjudgeable
from opgauge.ops.operator import Operator
from opgauge.ops.rule import Accuracy, Rule


def _scan(initial_state: torch.Tensor, scan_input: torch.Tensor, reverse: int = 0) -> tuple[torch.Tensor, ...]:
    """A prefix sum, as Hugging Face's WebGPU kernels define Scan: it has no body graph."""
    if scan_input.shape[0] == 0:
        return initial_state.clone(), scan_input.clone()
    if reverse:
        output = scan_input.flip(0).cumsum(0, dtype=scan_input.dtype).flip(0) + initial_state
        return output[0], output
    output = scan_input.cumsum(0, dtype=scan_input.dtype) + initial_state
    return output[-1], output


def onnx_operator(name: str) -> Operator:
    if name != "ai.onnx.Scan":
        raise Unjudgeable(f"{name} has no oracle: ai.onnx.Scan is the only ONNX operator that has")
    return Operator(
        name=name,
        parameters=("initial_state", "scan_input", "reverse"),
        defaults={"reverse": 0},
        baseline=_scan,
        oracle=_scan,
        rule=Rule(accuracy=Accuracy.SUM),
        defines_aliasing=False,
    )
