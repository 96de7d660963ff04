"""Trains a small compiled model on the library's fused kernels, and prints how often Python ran each one.

usage: python tests/library_in_graphs.py cpu|cuda FOLDER
"""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from replay_checks import launch_in_the_interpreter
from torch import nn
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
    device, runs = sys.argv[1], Counter()
    torch.manual_seed(0)
    model = Model().to(device)
    inputs = [torch.randn(2, 3, 3, 8, device=device).permute(0, 3, 1, 2) for _ in range(STEPS)]
    eager, steps = ([training(model, run, x) for x in inputs] for run in (model, compiled(model)))
    expected = [step() for step in eager]
    names = ["batch_norm_relu", "batch_norm_add_relu", "batch_norm_add", "swiglu", "add_rms_norm"]
    if device == "cpu":
        launch_in_the_interpreter()
    with (
        counted(OpaqueCall._forward),
        counted(OpaqueCall._backward),
        deployed(eager[0], Path(sys.argv[2], "k"), device=device, library=names) as deployment,
    ):
        for step, wanted in zip(steps, expected, strict=True):
            torch.testing.assert_close(step(), wanted, rtol=1e-3, atol=1e-5)
    assert calls(deployment) == dict.fromkeys(names, STEPS), deployment.counts
    print(*(f"{name} {count}" for name, count in sorted(runs.items())), sep="\n")
