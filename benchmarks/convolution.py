"""The library's convolutions beside cuDNN at its best and the floor, family by family. Needs a GPU.

usage: python benchmarks/convolution.py TRACES [--cases N] [--families NAME,...] [--sweep] [--out FILE]

It draws N of each family's backward cases whose id is odd, and times each with its forward pass. cuDNN runs with
`cudnn.benchmark`, and every result is compared with ATen's in float32. Depthwise and few-channel convolutions are also
timed in channels-last, as are the depthwise layers of ConvNeXt-T and EfficientNet-B0.

cuDNN's search can take a second for each pass, so N is small. A case is therefore drawn in proportion to its calls
times its elements, and stands for the calls that make the totals estimate the whole family's.

With --sweep it draws cases whose id is even, and times other tiles and designs beside those that the rules choose.
--out writes every time as JSON lines. Kernels are first compiled on every core.
"""

import argparse
import json
import math
import os
import random
import statistics
from bisect import bisect
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

import opgauge
from opgauge.judge.timing.roofline import BytesAndFlops, sample_floor
from opgauge.library._convolution import plans
from opgauge.library._convolution.problem import problem_of
from opgauge.library._convolution.tiles import FEW_CHANNELS
from opgauge.records.argument_text import parse_arguments
from opgauge.runtimes import open_runtime

SAMPLES = 5
# A result is wrong if it is this far from ATen's in float32, as a share of the largest value.
MOST_ERROR = 4e-3
# Each depthwise layer's channels, image size, filter size, stride and count, for 128 images.
MODELS = {
    "ConvNeXt-T": [(96, 56, 7, 1, 3), (192, 28, 7, 1, 3), (384, 14, 7, 1, 9), (768, 7, 7, 1, 3)],
    "EfficientNet-B0": [
        *[(32, 112, 3, 1, 1), (96, 112, 3, 2, 1), (144, 56, 3, 1, 1), (144, 56, 5, 2, 1), (240, 28, 5, 1, 1)],
        *[(240, 28, 3, 2, 1), (480, 14, 3, 1, 2), (480, 14, 5, 1, 1), (672, 14, 5, 1, 2), (672, 14, 5, 2, 1)],
        *[(1152, 7, 5, 1, 3), (1152, 7, 3, 1, 1)],
    ],
}
STRIPS = [
    *({"width": width, "depth": depth} for width, depth in ((2, 2), (2, 4), (4, 1), (4, 2))),
    *({"waves": 2}, {"fuses": 0}, {"fuses": 1, "width": 2, "depth": 1}),
]
LAST_STRIPS = [*STRIPS[2:], {"channels": 1}, {"channels": 2, "depth": 1}, {"channels": 4, "width": 2, "depth": 1}]
TILES = [
    {"rows": 128, "pixels": 256, "terms": 64, "warps": 8, "stages": 3, "resident": 1},
    {"rows": 128, "pixels": 128, "terms": 32, "warps": 4, "stages": 4, "resident": 2},
    {"rows": 256, "pixels": 64, "terms": 32, "warps": 8, "stages": 3, "resident": 2},
    {"rows": 64, "pixels": 128, "terms": 64, "warps": 4, "stages": 3, "resident": 2},
]
WEIGHT_TILES = [
    {f"weight_{name}": value for name, value in zip(TILES[0], tile, strict=True)}
    for tile in ((128, 64, 128, 8, 5, 1), (128, 32, 128, 4, 4, 2), (64, 64, 64, 4, 4, 3), (128, 32, 256, 8, 4, 1))
]
PRODUCTS = [*TILES, *WEIGHT_TILES]
POINTWISE = [*({name: value} for name in ("joins", "streams") for value in (0, 1)), *PRODUCTS]
FEW = [{"pixels": 256, "warps": 8, "resident": 2}, {"terms": 64}, {"weight_terms": 32}, {"weight_resident": 5}]
SWEEPS = {"depthwise": STRIPS, "1x1": POINTWISE, "grouped": [{"packs": 0}, *PRODUCTS], "few-channel": FEW}


class Layer(NamedTuple):
    """A layer is one convolution in float16. `strides` are the input's and the gradient's, where a trace gives them."""

    family: str
    calls: float
    input: tuple
    weight: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    groups: int
    wanted: tuple
    strides: tuple = (None, None)
    channels_last: bool = False

    def tensors(self, device):
        """Returns the input, the weight, the bias and the output's gradient."""

        def draw(shape, strides=None):
            if strides is None or self.channels_last:
                layout = torch.channels_last if self.channels_last and len(shape) == 4 else torch.contiguous_format
                return torch.empty(shape, dtype=torch.float16, device=device, memory_format=layout).normal_()
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            return torch.randn(span, dtype=torch.float16, device=device).as_strided(shape, strides)

        source, weight = draw(self.input, self.strides[0]), draw(self.weight)
        grad = draw(self.problem(source, weight, None).output.shape, self.strides[1])
        return source, weight, draw(self.weight[:1]) if self.wanted[2] else None, grad

    def problem(self, source, weight, grad):
        return problem_of(source, weight, grad, self.stride, self.padding, self.dilation, self.groups, True, False)

    def ours(self, tensors, is_backward, tuning):
        source, weight, bias, grad = tensors
        if is_backward:
            return partial(
                plans.Backward(self.problem(source, weight, grad), self.wanted, tuning), grad, source, weight
            )
        return partial(plans.Forward(self.problem(source, weight, None), tuning), source, weight, bias)

    def aten(self, tensors, is_backward):
        source, weight, bias, grad = tensors
        windows = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        if is_backward:
            backward = torch.ops.aten.convolution_backward
            return partial(backward, grad, source, weight, self.weight[:1], *windows, self.wanted)
        return partial(torch.convolution, source, weight, bias, *windows)

    def work(self, tensors, is_backward):
        source, weight, _, grad = (each if each is None else each.numel() * 2 for each in tensors)
        covered = min(source, grad // self.weight[0] * self.input[1] * math.prod(self.weight[2:]))
        flops = grad * math.prod(self.weight[1:])
        if not is_backward:
            return BytesAndFlops(covered + weight, grad, flops, torch.float16, True)
        for_input, for_weight, _ = self.wanted
        read, written = grad + for_weight * covered + for_input * weight, for_input * source + for_weight * weight
        return BytesAndFlops(read, written, flops * (for_input + for_weight), torch.float16, True)


def traced_layers(traces, parity):
    for case in opgauge.load_cases(traces):
        if case.op != "aten.convolution_backward.default" or int(case.id, 16) % 2 != parity:
            continue
        grad, source, weight, _, *windows, transposed, _, groups, wanted = parse_arguments(case.args).positional
        if (
            transposed
            or len(source.shape) != 4
            or any(1 not in each for each in zip(windows[0], windows[2], strict=True))
        ):
            continue
        is_depthwise = 1 < groups == source.shape[1] == weight.shape[0]
        family = (
            "depthwise"
            if is_depthwise
            else "grouped"
            if groups > 1
            else "1x1"
            if weight.shape[2:] == (1, 1)
            else "few-channel"
        )
        if family != "few-channel" or source.shape[1] <= FEW_CHANNELS:
            yield Layer(
                family, case.count, source.shape, weight.shape, *map(tuple, windows), groups, tuple(wanted),
                (source.stride, grad.stride),
            )  # fmt: skip


def model_layers(name):
    for channels, size, taps, stride, calls in MODELS[name]:
        shapes = (128, channels, size, size), (channels, 1, taps, taps)
        windows = (stride,) * 2, (taps // 2,) * 2, (1, 1)
        yield Layer(name, calls, *shapes, *windows, channels, (True, True, taps == 7), channels_last=True)


def elements_of(layer):
    images, channels, *sides = layer.input
    return images * math.prod(sides) * (channels + layer.weight[0] / math.prod(layer.stride))


def sample_of(layers, count):
    """Draws one layer from each of `count` equal shares of all the calls' elements, in the order of their shapes."""
    layers = sorted(layers, key=lambda each: (each.weight[2:], each.stride, each.input[2:], each.weight, each.input))
    ends = list(accumulate(each.calls * elements_of(each) for each in layers))
    share, draw = ends[-1] / count, random.Random(0).random
    hits = Counter(bisect(ends, (at + draw()) * share) for at in range(count))
    return [layers[at]._replace(calls=times * share / elements_of(layers[at])) for at, times in hits.items()]


def drawn_layers(options):
    """Returns the layers to time. A sweep takes no layer of the models, on which results are reported."""
    traced, layers = list(traced_layers(options.traces, int(not options.sweep))), []
    for family in options.families.split(","):
        if family in MODELS:
            layers += [] if options.sweep else model_layers(family)
            continue
        layers += (sample := sample_of([each for each in traced if each.family == family], options.cases))
        if family == "depthwise" or (family == "few-channel" and not options.sweep):
            layers += [each._replace(channels_last=True) for each in sample]
    return layers


def tunings_of(layer, is_backward, sweeps):
    if not sweeps:
        return [{}]
    every = LAST_STRIPS if layer.channels_last else SWEEPS[layer.family]
    for_backward = [any(name.startswith(("weight_", "fuses")) for name in each) for each in every]
    return [{}, *(each for each, is_for in zip(every, for_backward, strict=True) if is_backward or not is_for)]


def compile_ahead(layer, is_backward, tuning):
    """Fills Triton's cache on disk, from tensors with no memory. Returns why a tuning fails, if it does."""
    run = JITFunction.run

    def compile_only(self, *args, warmup, **options):
        return run(self, *args, warmup=True, **options)

    tensors = layer.tensors("meta")
    try:
        with mock.patch.object(Layer, "problem", on_the_gpu), mock.patch.object(JITFunction, "run", compile_only):
            layer.ours(tensors, is_backward, tuning)()
    except Exception as error:
        if not tuning:
            raise
        return repr(error)[:200]
    return None


def on_the_gpu(layer, *tensors, problem=Layer.problem):
    return problem(layer, *tensors)._replace(device=torch.device("cuda", 0))


def error_of(results, expected):
    pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    errors = [(ours - exact).abs().max() / exact.abs().max() for ours, exact in pairs if ours is not None]
    return torch.stack(errors).max().nan_to_num(math.inf).item()


def timed(runtime, work):
    stopwatch = runtime.stopwatch()
    work()
    readings = [stopwatch.time(lambda: work).without_outputs() for _ in range(SAMPLES + 1)]
    return statistics.median(each.seconds for each in readings[1:])


def measured(runtime, layer, is_backward, tunings):
    """Yields a row for each tuning."""
    tensors = layer.tensors(runtime.device)
    torch.backends.cudnn.benchmark = False
    expected = layer.aten([each if each is None else each.float() for each in tensors], is_backward)()
    torch.backends.cudnn.benchmark = True
    row = layer._asdict() | {"pass": "backward" if is_backward else "forward"}
    row["cudnn_s"] = timed(runtime, layer.aten(tensors, is_backward))
    row["floor_s"] = sample_floor(layer.work(tensors, is_backward), runtime, lambda: None)().seconds
    for tuning in tunings:
        work = layer.ours(tensors, is_backward, tuning)
        yield row | {"tuning": tuning, "error": error_of(work(), expected), "ours_s": timed(runtime, work)}


def print_totals(rows):
    groups = defaultdict(list)
    for row in rows:
        for part in (row["pass"], "both"):
            groups[row["family"], "channels-last" if row["channels_last"] else "as recorded", part].append(row)
    print("| Family | Layout | Pass | Cases | Ours, ms | cuDNN, ms | Speedup | Least speedup | Over the floor |")
    for key, own in sorted(groups.items()):
        ours, cudnn, floor = (sum(row["calls"] * row[name] for row in own) for name in ("ours_s", "cudnn_s", "floor_s"))
        figures = (
            ours * 1e3,
            cudnn * 1e3,
            cudnn / ours,
            min(row["cudnn_s"] / row["ours_s"] for row in own),
            ours / floor,
        )
        print("|", " | ".join([*key, str(len(own)), *(f"{each:.2f}" for each in figures)]), "|")


def print_sweep(rows):
    rules, *others = rows
    times = ", ".join(f"{name} {rules[f'{name}_s'] * 1e6:.0f} us" for name in ("ours", "cudnn", "floor"))
    print(*(rules[name] for name in ("family", "pass", "input", "weight", "stride", "channels_last")), times)
    for row in sorted(others, key=lambda row: row["ours_s"]):
        print(f"  {rules['ours_s'] / row['ours_s']:.2f}x with {row['tuning']}", flush=True)


def main(options):
    passes = [(layer, is_backward) for layer in drawn_layers(options) for is_backward in (False, True)]
    runtime, rows = open_runtime("cuda"), []
    torch.backends.cudnn.allow_tf32 = False
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version(), flush=True)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), mp_context=get_context("spawn")) as pool:
        failures = [
            [(tuning, pool.submit(compile_ahead, *each, tuning)) for tuning in tunings_of(*each, options.sweep)]
            for each in passes
        ]
    with options.out.open("w") if options.out else nullcontext() as out:
        for each, compiled in zip(passes, failures, strict=True):
            for tuning, failure in compiled:
                if failure.result():
                    print(tuning, "does not compile:", failure.result())
            own = list(measured(runtime, *each, [tuning for tuning, failure in compiled if not failure.result()]))
            if out:
                print(*map(json.dumps, own), sep="\n", file=out, flush=True)
            if options.sweep:
                print_sweep(own)
            rows += own
    print_totals([row for row in rows if not row["tuning"]])
    if wrong := [row for row in rows if row["error"] > MOST_ERROR]:
        raise SystemExit("\n".join(["These results are wrong:", *map(json.dumps, wrong)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces")
    parser.add_argument("--cases", type=int, help="for each family; 12, or 3 in a sweep")
    parser.add_argument("--families", default=",".join([*SWEEPS, *MODELS]))
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    given.cases = given.cases or (3 if given.sweep else 12)
    main(given)
