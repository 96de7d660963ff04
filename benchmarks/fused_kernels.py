"""The library's kernels for the `fused` suite beside eager, torch.compile, Liger and the floor. Needs a GPU.

usage: python benchmarks/fused_kernels.py [--sweep] [--only NAME,...] [--cases N] [--small]

It times both passes of the training cases whose id is odd, with the judge's stopwatch. With --sweep it instead tries
other values for each of the kernels' tile rules, one at a time, on the cases whose id is even. --small takes each
definition's small case, to try this script out.

The judge gives a backward pass contiguous gradients. Here they have their outputs' layout, as they do in a model.
`batch_norm` is the suite's batch norms with nothing after them, so its eager is cuDNN. Liger is left out if it is not
installed. The exit status is 1 if a library kernel fails, or is much further from the float32 reference than eager is.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import runpy
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import opgauge
from opgauge.kernels.directory import LIBRARY
from opgauge.runtimes import open_runtime

LIGER = Path(__file__).parent / "liger"
PLAIN = "batch_norm"
SAMPLES = 9
MOST_COMPILERS = 12
# The positions of the arguments that a backward pass need not read, which its floor leaves out.
UNREAD = {"rotary_embedding": (0, 1), "add_rms_norm": (1,), "batch_norm_add": (1,), "batch_norm_add_relu": (1,)}
# For each module with tile rules: the definitions that it serves, and the other values to try.
RULES = {
    "_norms.rms_norm": (
        ("rms_norm", "add_rms_norm"),
        {
            "FORWARD_TILE": (4096,),
            "FORWARD_THREAD_BYTES": (64, 128),
            "BACKWARD_TILE": (2048, 8192),
            "WARPS_PER_SM": (16,),
            "PREFETCHED_TILES": (0, 2, 4),
            "STRIP_WIDTH": (8, 16),
        },
    ),
    "_activations.gated": (("swiglu",), {"WARPS": (8,), "FORWARD_PER_THREAD": (16, 32), "BACKWARD_PER_THREAD": (16,)}),
    "rotary_embedding.rotary_embedding_implementation_triton": (
        ("rotary_embedding",),
        {"WARPS": (2, 8), "HEADS_PER_THREAD": (2,)},
    ),
    "_losses.cross_entropy": (
        ("cross_entropy",),
        {"UNROLL": (2, 8), "MOST_WARPS": (8, 32), "GRADIENT_UNROLL": (2, 8), "GRADIENT_WARPS": (8,)},
    ),
    "linear_cross_entropy.linear_cross_entropy_implementation_triton": (
        ("linear_cross_entropy",),
        {"CHUNKS": (4, 16), "MEMORY_SHARE": (1,)},
    ),
    "_norms.channels_last": (
        ("batch_norm_relu", "batch_norm_silu"),
        {
            "WARPS": (8, 16),
            "LANES": (4, 16),
            "SLABS": (2,),
            "STATISTICS_SLABS": (4,),
            "PERSISTENT_BLOCKS_PER_SM": (2, 3),
        },
    ),
}

runtime = cache(partial(open_runtime, None))


class Call(NamedTuple):
    """One case of a definition, with its calls. `name` is the definition's, or else `PLAIN`."""

    name: str
    definition: str
    position: int
    count: int


class Setting(NamedTuple):
    """Another value for one tile rule."""

    module: str
    rule: str
    value: float


def chosen_calls(parity: int, most: int, is_small: bool) -> dict[str, list[Call]]:
    """Draws some calls of each definition. Plain batch norm gets them all, since it has nothing slow to compile."""
    by_parity: dict[str, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for case in opgauge.load_cases("fused"):
        name = case.definition.name
        if is_small != bool(case.calls) and case.op.endswith(".backward") and (LIBRARY / name).is_dir():
            own = parity if is_small else int(case.id, 16) % 2
            by_parity[name][own].append(Call(name, name, case.position, max(case.count, 1)))
    found = {name: own[parity] for name, own in by_parity.items() if own[parity]}
    swept = {name for names, _ in RULES.values() for name in names}
    # Nothing is tuned on a definition that is not swept, so where it has no odd case, its even ones will do.
    found |= {name: own[0] for name, own in by_parity.items() if name not in found and name not in swept and parity}
    plain = [call._replace(name=PLAIN) for name, own in found.items() if name.startswith(PLAIN) for call in own]
    return {name: random.Random(0).sample(own, min(most, len(own))) for name, own in found.items()} | {PLAIN: plain}


def definition_of(call: Call) -> Any:
    return importlib.import_module(f"opgauge.cases.suites.fused.{call.definition}")


def arguments_of(call: Call) -> tuple[Any, ...]:
    cases = definition_of(call).cases()
    with torch.device("meta"):
        for _ in range(call.position):
            next(cases)
    with runtime().device:
        arguments = next(cases)
    return (arguments[0], *arguments[-6:]) if call.name == PLAIN else arguments


def plain_reference(x: Tensor, *others: Any) -> Tensor:
    return torch.nn.functional.batch_norm(x, *others[:4], True, *others[4:])


def library_kernel(call: Call, setting: Setting | None = None) -> Callable[..., Any]:
    """Imports the library anew, since a kernel keeps the plans that it made under the old rules."""
    for name in [name for name in sys.modules if name.startswith("opgauge.library.")]:
        del sys.modules[name]
    if setting:
        rules = vars(importlib.import_module(f"opgauge.library.{setting.module}"))
        assert setting.rule in rules, f"{setting.module} has no rule {setting.rule}"
        rules[setting.rule] = setting.value
    if call.name == PLAIN:
        fused = importlib.import_module("opgauge.library._norms.fused_batch_norm").fused_batch_norm
        return lambda x, *others: fused(x, None, *others, activation=0)
    module = importlib.import_module(f"opgauge.library.{call.name}.{call.name}_implementation_triton")
    return getattr(module, f"{call.name}_kernel_impl")


def peers_of(call: Call) -> dict[str, Callable[..., Any]]:
    if call.name == PLAIN:
        return {"eager": plain_reference}
    torch.compiler.reset()
    reference = definition_of(call).reference
    peers = {"eager": reference, "compile": torch.compile(reference, dynamic=False)}
    if (file := LIGER / call.name / f"{call.name}_implementation_liger.py").exists() and find_spec("liger_kernel"):
        peers["Liger"] = runpy.run_path(str(file))[f"{call.name}_kernel_impl"]
    return peers


def copies(values: Any, dtype: torch.dtype | None = None) -> list[Any]:
    """Each call gets copies, since Liger overwrites its arguments."""

    def copy(each: Tensor) -> Tensor:
        own = dtype if dtype and each.is_floating_point() else each.dtype
        return each.detach().to(own, copy=True).requires_grad_(each.requires_grad)

    return [copy(each) if isinstance(each, Tensor) else each for each in values]


class Passes:
    """The two passes of one call, for any function that takes its arguments."""

    def __init__(self, call: Call) -> None:
        self.call, self.arguments = call, arguments_of(call)
        self.reference = plain_reference if call.name == PLAIN else definition_of(call).reference
        with torch.no_grad():
            outputs = tree_leaves(self.reference(*copies(self.arguments)))
        self.upstream = [torch.randn_like(each) for each in outputs]

    def forward(self, function: Callable[..., Any]) -> Callable[[], Any]:
        return partial(function, *copies(self.arguments))

    def backward(self, function: Callable[..., Any]) -> Callable[[], Any]:
        arguments = copies(self.arguments)
        return partial(_gradients, tree_leaves(function(*arguments)), arguments, copies(self.upstream))

    def both(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> Callable[[], list[Tensor]]:
        arguments, upstream = copies(self.arguments, dtype), copies(self.upstream, dtype)

        def work() -> list[Tensor]:
            outputs = tree_leaves(function(*arguments))
            return [*(each.detach() for each in outputs), *_gradients(outputs, arguments, upstream)]

        return work

    def times(self, function: Callable[..., Any]) -> list[float]:
        """Gives the device's seconds for each pass, and then the host's for both."""
        forward, backward = (_timed(partial(each, function)) for each in (self.forward, self.backward))
        return [forward[0], backward[0], forward[1] + backward[1]]

    def floors(self) -> list[float]:
        """Times streaming kernels of as many bytes. Where two gradients can be one tensor, that counts once."""
        sizes = [each.nbytes if isinstance(each, Tensor) else 0 for each in self.arguments]
        read = sum(size for at, size in enumerate(sizes) if at not in UNREAD.get(self.call.name, ()))
        written = sum(each.nbytes for each in self.arguments if getattr(each, "requires_grad", False))
        written -= sizes[1] if self.call.name in ("add_rms_norm", "batch_norm_add") else 0
        outputs = sum(each.nbytes for each in self.upstream)
        streams = (runtime().stream(nbytes, reads=True) for nbytes in (sum(sizes) + outputs, outputs + read + written))
        return [*(_timed(lambda work=work: work)[0] for work in streams), 0.0]

    def is_right(self, function: Callable[..., Any]) -> bool:
        """Whether each output and gradient is within twice eager's error, or within a step of the input's dtype."""
        exact, step = self.both(self.reference, torch.float32)(), torch.finfo(self.arguments[0].dtype).eps

        def errors(function: Callable[..., Any]) -> list[float]:
            pairs = zip(self.both(function)(), exact, strict=True)
            return [float((own - wanted).norm() / wanted.norm()) for own, wanted in pairs]

        pairs = zip(errors(function), errors(self.reference), strict=True)
        return all(own <= max(2 * eager, step) for own, eager in pairs)


def _gradients(outputs: list[Tensor], arguments: list[Any], upstream: list[Tensor]) -> tuple[Tensor, ...]:
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, [each for each in arguments if getattr(each, "requires_grad", 0)], upstream)


def _timed(prepare: Callable[[], Callable[[], Any]]) -> tuple[float, float]:
    prepare()()
    stopwatch = runtime().stopwatch()
    readings = [stopwatch.time(prepare).without_outputs() for _ in range(SAMPLES)]
    return statistics.median(each.seconds for each in readings), statistics.median(each.host_s for each in readings)


def _compile(call: Call, setting: Setting | None, with_peers: bool) -> None:
    # Whatever fails here fails again when it is timed, and is reported then.
    with suppress(Exception):
        passes = Passes(call)
        for function in [library_kernel(call, setting), *(peers_of(call).values() if with_peers else ())]:
            passes.both(function)()
        del passes
        torch.cuda.empty_cache()


def fill_caches(jobs: list[tuple[Call, Setting | None, bool]]) -> None:
    """Compiling takes far longer than timing, so it is first done on many cores, into the compilers' disk caches."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = min(len(os.sched_getaffinity(0)) - 2, MOST_COMPILERS, len(jobs))
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile, *zip(*jobs, strict=True)))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure(calls: dict[str, list[Call]]) -> bool:
    fill_caches([(call, None, True) for own in calls.values() for call in own])
    columns, is_right = ("library", "eager", "compile", "Liger", "floor"), True
    totals: dict[str, list[tuple[int, dict[str, list[float]]]]] = defaultdict(list)
    print("Microseconds, as forward + backward. The host's are the library's / eager's.")
    row("Definition", "Shape", "Calls", *columns, "Host", "Peak memory over eager's", "Right")
    for call in (call for own in calls.values() for call in own):
        passes, kernel, times = Passes(call), library_kernel(call), {}
        for name, function in {"library": kernel, **peers_of(call)}.items():
            try:
                times[name] = passes.times(function)
            except Exception as error:
                print(f"{name} failed on {call}: {type(error).__name__}: {error}"[:2000], flush=True)
        if not {"library", "eager"} <= times.keys():
            is_right = False
            continue
        if call.name != "linear_cross_entropy":
            times["floor"] = passes.floors()
        peaks = [runtime().peak_bytes(passes.both(each)) for each in (kernel, passes.reference)]
        is_right &= (is_close := passes.is_right(kernel))
        cells = [
            f"{times[each][0] * 1e6:.1f} + {times[each][1] * 1e6:.1f}" if each in times else "" for each in columns
        ]
        host = f"{times['library'][2] * 1e6:.0f} / {times['eager'][2] * 1e6:.0f}"
        peak = f"{peaks[0] / peaks[1]:.2f}" if all(peaks) else ""
        row(call.name, list(passes.arguments[0].shape), call.count, *cells, host, peak, is_close)
        totals[call.name].append((call.count, times))

    print(
        "Each one's time for both passes over the library's, weighted by calls. The least of any case is in brackets."
    )
    row("Definition", *columns[1:])
    for name, own in totals.items():
        row(name, *(_ratio(own, column) for column in columns[1:]))
    return is_right


def _ratio(measured: list[tuple[int, dict[str, list[float]]]], peer: str) -> str:
    pairs = [
        (count * sum(each[peer][:2]), count * sum(each["library"][:2])) for count, each in measured if peer in each
    ]
    if not pairs:
        return ""
    theirs, ours = map(sum, zip(*pairs, strict=True))
    return f"{theirs / ours:.2f} ({min(a / b for a, b in pairs):.2f})"


def sweep(calls: dict[str, list[Call]]) -> bool:
    settings = {
        name: [Setting(module, rule, value) for rule, values in rules.items() for value in values]
        for module, (names, rules) in RULES.items()
        for name in names
        if name in calls
    }
    fill_caches(
        [(call, each, False) for name, own in settings.items() for each in (None, *own) for call in calls[name]]
    )
    print("Each pass's time over that with the present rules, weighted by calls. A last run of those shows the noise.")
    row("Definition", "Rule", "Value", "Forward", "Backward")
    is_right = True
    for name, own in settings.items():
        every, present = [Passes(call) for call in calls[name]], []
        for setting in (None, *own, None):
            try:
                kernel = library_kernel(calls[name][0], setting)
                times = [(each.call.count, each.times(kernel)) for each in every]
                assert every[0].is_right(kernel), "its results are wrong"
            except Exception as error:
                print(f"{name} failed with {setting}: {type(error).__name__}: {error}"[:2000], flush=True)
                is_right = False
                continue
            total = [sum(count * each[at] for count, each in times) for at in (0, 1)]
            if present:
                row(name, *(setting[1:] if setting else ("", "")), *(f"{total[at] / present[at]:.3f}" for at in (0, 1)))
            present = present or total
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--only", type=lambda names: names.split(","), help="the definitions to measure")
    parser.add_argument("--cases", type=int, default=3, help="the most cases of each definition")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    calls = chosen_calls(0 if options.sweep else 1, options.cases, options.small)
    if unknown := set(options.only or ()) - calls.keys():
        parser.error(f"no cases for {', '.join(sorted(unknown))}; there are some for {', '.join(calls)}")
    print(runtime().environment().hardware, "with PyTorch", torch.__version__)
    calls = {name: calls[name] for name in options.only or calls}
    return 0 if (sweep if options.sweep else measure)(calls) else 1


if __name__ == "__main__":
    sys.exit(main())
