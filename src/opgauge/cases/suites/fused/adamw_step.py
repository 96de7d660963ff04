"""One step of AdamW in mixed precision. It updates the float32 weights and both moments in place.

Only the gradient is in bfloat16. Weights in bfloat16 would round the decay away.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import normal


def reference(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    grad = grad.to(param.dtype)
    param.mul_(1 - lr * weight_decay)
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = (exp_avg_sq / (1 - beta2**step)).sqrt() + eps
    param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))


CASES = merged(
    (21, 96),
    # The three matrices of each MLP, or of each of its experts.
    (
        ((s.model.mlp_width, s.model.width), s.name, 3 * s.model.layers * max(s.model.experts, 1))
        for s in STEPS
        if s.trains
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for shape in CASES:
        param, exp_avg = (normal(*shape, std=std, dtype=torch.float32) for std in (0.02, 0.003))
        exp_avg_sq = torch.empty(shape, dtype=torch.float32).uniform_(1e-5, 1e-4)
        yield param, normal(*shape, std=0.01), exp_avg, exp_avg_sq, 10, 3e-4, 0.9, 0.95, 1e-8, 0.1
