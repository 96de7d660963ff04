"""Trains a small model on the library's fused kernels, and prints how often Python ran each one.

usage: python tests/library_in_graphs.py cpu|cuda FOLDER eager|checkpointed|compiled
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from replay_checks import launch_in_the_interpreter
from torch import nn
from torch.utils.checkpoint import checkpoint
from tuned import calls, compiled, deployed, training

from opgauge.deploy.opaque import OpaqueCall

STEPS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))
        self.scale, self.gate = nn.Parameter(torch.rand(8)), nn.Linear(8, 8)

    def forward(self, x):
        x = self.norms[0](x).relu()
        x = (self.norms[1](x) + x.cos()).relu()
        x = (self.norms[2](x) + x.sin()).permute(0, 2, 3, 1).flatten(1, 2).cos()
        total = x.sin() + nn.functional.silu(self.gate(x)) * x
        return total * (self.scale * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6))).sin()


def counted(method):
    def run(call, *arguments):
        runs[f"{call.fused.case.op}{method.__name__}"] += 1
        return method(call, *arguments)

    return mock.patch.object(OpaqueCall, method.__name__, run)


if __name__ == "__main__":
    (device, folder, way), runs = sys.argv[1:], Counter()
    torch.manual_seed(0)
    model = Model().to(device)
    inputs = [torch.randn(2, 3, 3, 8, device=device).permute(0, 3, 1, 2) for _ in range(STEPS)]
    own = compiled(model) if way == "compiled" else model
    own = partial(checkpoint, model, use_reentrant=False) if way == "checkpointed" else own
    eager, steps = ([training(model, run, x) for x in inputs] for run in (model, own))
    # Checkpointing updates the running statistics twice.
    expected = [step() for step in (eager if way == "compiled" else steps)]
    names = ["batch_norm_relu", "batch_norm_add_relu", "batch_norm_add", "swiglu", "add_rms_norm"]
    if device == "cpu":
        launch_in_the_interpreter()
    with (
        counted(OpaqueCall._forward),
        counted(OpaqueCall._backward),
        deployed(eager[0], Path(folder, "k"), device=device, library=names) as deployment,
    ):
        for step, wanted in zip(steps, expected, strict=True):
            torch.testing.assert_close(step(), wanted, rtol=1e-3, atol=1e-5)
        assert calls(deployment) == dict.fromkeys(names, STEPS * (1 + (way == "checkpointed"))), deployment.counts
        if way == "eager":
            loss, weights = model(inputs[0]).square().mean(), list(model.parameters())
            first, second = (torch.autograd.grad(loss, weights, create_graph=True) for _ in range(2))
            torch.testing.assert_close(first, second, rtol=0, atol=0)
            with pytest.raises(RuntimeError, match="differentiate twice"):
                first[0].sum().backward()
    print(*(f"{name} {count}" for name, count in sorted(runs.items())), sep="\n")
