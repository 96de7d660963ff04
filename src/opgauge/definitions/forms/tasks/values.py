"""Draws a task's random inputs, from the ranges that its own benchmark would give them.

SOL-ExecBench infers a range from an input's name and description, and its solutions may rely on that. But it sets a
norm's weight to 1 and its bias to 0, with which a kernel that ignores them passes. Here they vary around those values.
"""

import math
import random
import re
from collections.abc import Callable

import torch
from torch import Tensor

from opgauge.definitions.forms.tasks.schema import Port, Task

Shape = tuple[int, ...]

LARGEST_INTEGER = 1024
_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")


def _uniform(low: float, high: float) -> Callable[[Shape], Tensor]:
    return lambda shape: torch.empty(shape).uniform_(low, high)


# By a pattern for the whole name. The first that matches counts.
_BY_NAME: dict[str, Callable[[Shape], Tensor]] = {
    r".*norm\d*_weight": _uniform(0.5, 1.5),
    r".*norm\d*_bias": _uniform(-0.5, 0.5),
    r"(x|text|aspect_ratio|drop|attention)_mask": lambda shape: torch.randint(2, shape),
    r"cos|cos_cached|rope_cos": lambda shape: torch.randn(shape).clamp(-math.pi, math.pi).cos(),
    r"sin|sin_cached|rope_sin": lambda shape: torch.randn(shape).clamp(-math.pi, math.pi).sin(),
    r"(.*_)?(rstd|std|var|variance)\d*": lambda shape: torch.randn(shape).abs() + 0.1,
    r"A": _uniform(-1, -0.001),
    r"A_log": _uniform(-5, -1),
    r"A_cumsum": lambda shape: _uniform(-0.1, 0)(shape).cumsum(-1),
    r"g": _uniform(-5, 0),
    r"(attn|attention|routing)_weights": lambda shape: torch.randn(shape).softmax(-1),
}
_MATRIX = re.compile(r"(weight|.*_(weights?|projs?|weight_matrix))\d*")


def random_scalar(name: str, port: Port) -> bool | int | float:
    """It is the same in every draw, since it is a part of the case's text."""
    generator = random.Random(name)
    if port.dtype == "bool":
        return generator.random() < 0.5
    # Most are a scale, an epsilon or a count, for which a negative value would be invalid.
    return generator.uniform(0.1, 1) if "float" in port.dtype else generator.randint(1, 8)


def random_tensor(task: Task, name: str, shape: Shape) -> Tensor:
    port = task.interface.inputs[name]
    dtype: torch.dtype = getattr(torch, port.dtype)
    if dtype is torch.bool:
        return torch.randint(2, shape, dtype=dtype)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.randint(
            max(limits.min, -LARGEST_INTEGER), min(limits.max + 1, LARGEST_INTEGER), shape, dtype=dtype
        )
    if dtype.itemsize == 1:
        return torch.randn(shape, dtype=torch.bfloat16).clamp_(-2, 2).to(dtype)
    if task.interface.op_type == "sampling" and name == "probs":
        return torch.randn(shape).softmax(-1).to(dtype)
    shaped = _shaped(name, (port.description or "").lower(), shape, dtype) if task.shapes_values else None
    return torch.randn(shape, dtype=dtype) if shaped is None else shaped.to(dtype)


def _shaped(name: str, description: str, shape: Shape, dtype: torch.dtype) -> Tensor | None:
    is_causal = name in ("attention_mask", "causal_mask") or all(w in description for w in ("attention mask", "causal"))
    if is_causal and len(shape) > 1 and shape[-1] == shape[-2]:
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if name.endswith("_mask") and _BINARY.search(description):
        return torch.randint(2, shape)
    for pattern, draw in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            return draw(shape)
    if "softmax" in description and "output" in description:
        return torch.randn(shape).softmax(-1)
    if len(shape) > 1 and _MATRIX.fullmatch(name):
        return torch.randn(shape, dtype=dtype).div_(math.sqrt(shape[-1]))
    return None
