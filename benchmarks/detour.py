"""Measures what `enable` adds to a call that ends in ATen, with the gate in front of the router and without it.

usage: python benchmarks/detour.py [cpu|cuda]
"""

import statistics
import sys
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from unittest import mock

import torch

from opgauge.deploy import dispatcher
from opgauge.deploy.router import Installed

ROUNDS, CALLS = 41, 2000


def main(device: str) -> None:
    x, images, weight = (torch.ones(shape, device=device) for shape in [(4, 4), (1, 2, 2, 2), (2, 2, 1, 1)])
    pair, vector = [x, x], torch.ones(2, device=device)
    calls: dict[str, tuple[Callable[[], object], str]] = {
        "aten.sum.dim_IntList": (lambda: x.sum(0), "((T([9, 9], f32), [0]), {})"),
        "aten.cat.default": (lambda: torch.cat(pair), "(([T([9], f32), T([9], f32)],), {})"),
        "aten.convolution.default": (
            lambda: torch.conv2d(images, weight),
            "((T([1, 2, 9, 9], f32), T([2, 2, 1, 1], f32), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1), {})",
        ),
        "aten.max_pool2d_with_indices.default": (
            lambda: torch.nn.functional.max_pool2d_with_indices(images, 2),
            "((T([1, 2, 9, 9], f32), [2, 2]), {})",
        ),
        "aten.native_batch_norm.default": (
            lambda: torch.native_batch_norm(images, vector, vector, None, None, True, 0.1, 1e-5),
            "((T([1, 2, 9, 9], f32), None, None, None, None, True, 0.1, 1e-05), {})",
        ),
    }
    for op, (call, other_case) in calls.items():
        routers = dispatcher.Routers({op: {other_case: Installed("unused", call)}}, device)
        added: dict[str, list[float]] = {"with the gate": [], "without": []}
        for _ in range(ROUNDS):
            for way, times in added.items():
                stock_s = timeit.timeit(call, number=CALLS)
                with (
                    mock.patch.object(dispatcher, "gate_library", lambda: None) if way == "without" else nullcontext(),
                    routers.installed(),
                ):
                    times.append((timeit.timeit(call, number=CALLS) - stock_s) / CALLS)
        print(op, *(f"{way}: {statistics.median(times) * 1e6:+.2f} us" for way, times in added.items()), sep="; ")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
