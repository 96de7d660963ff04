"""The library beside its peers, as docs/method/measurements.md gives it. Needs a GPU.

usage: python benchmarks/library.py TRACES OUT [COMPILED]

The library was tuned on cases whose id is even, so the traces' cases here are a random sample of those whose id is odd.
torch.compile takes seconds for each case, so it gets only COMPILED of each operator.
"""

import os
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

import opgauge
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments, Dtype, TensorSpec

COMPILED = [
    *("native_batch_norm", "native_batch_norm_backward", "native_layer_norm", "native_layer_norm_backward"),
    *("sum", "_softmax_backward_data", "avg_pool2d_backward"),
]
TRACED = [
    *COMPILED,
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "avg_pool2d", "_embedding_bag"),
    *("upsample_bilinear2d_backward", "slice_backward", "constant_pad_nd"),
]
CASES_EACH = 50


def name_of(op: str) -> str:
    return op.split(".")[1] if op.startswith("aten.") else op


def as_cudnn(case: opgauge.Case) -> tuple[str, Arguments] | None:
    """The call that an eager model makes under autocast, where the vectors are float32. cuDNN needs a weight."""
    given = parse_arguments(case.args).map(
        lambda each: replace(each, dtype=Dtype.f32) if isinstance(each, TensorSpec) and len(each.shape) == 1 else each
    )
    images = [each for each in given.tensors() if len(each.shape) > 1]
    if any(each.stride is not None or len(each.shape) != 4 for each in images):
        return None
    if name_of(case.op) == "native_batch_norm" and given.positional[1] is not None:
        return "aten.cudnn_batch_norm.default", given
    if name_of(case.op) == "native_batch_norm_backward" and given.positional[2] is not None and given.positional[7]:
        grad, source, *vectors, _, eps, _ = given.positional
        return "aten.cudnn_batch_norm_backward.default", Arguments(
            [source, grad, *vectors, eps, TensorSpec((0,), Dtype.u8)], {}
        )
    return None


def by_operator(results: list[opgauge.Result]) -> dict[str, list[opgauge.Result]]:
    print(dict(Counter(result.status for result in results)), "on", results[0].hardware, flush=True)
    for result in [result for result in results if result.status != "passed"][:10]:
        print(" ", result.status, result.op, result.edge, result.args[:150], result.message[:300])
    groups = defaultdict(list)
    for result in results:
        if result.timing and result.timing.over_floor:
            groups[name_of(result.op)].append(result)
    return groups


def print_table(groups: dict[str, list[opgauge.Result]]) -> None:
    print("| Operator | Cases | Over the floor | Worst | Baseline | Least speedup | Host, us | Baseline's host |")
    for name, results in groups.items():
        timings = [result.timing for result in results]
        ratios = [
            geometric_mean(each.over_floor for each in timings),
            max(each.over_floor for each in timings),
            geometric_mean(each.baseline_s / each.floor_s for each in timings),
            min(each.speedup or 1 for each in timings),
        ]
        hosts = [geometric_mean(getattr(each, f"{side}_host_s") for each in timings) for side in ("kernel", "baseline")]
        cells = [name, len(timings), *(f"{each:.2f}" for each in ratios), *(f"{each * 1e6:.0f}" for each in hosts)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def drawn(cases: list[opgauge.Case], names: list[str], count: int) -> list[opgauge.Case]:
    groups = ([case for case in cases if name_of(case.op) == name] for name in names)
    return [case for group in groups for case in random.Random(0).sample(group, min(count, len(group)))]


def library_cases(traces: str, out: Path) -> list[opgauge.Case]:
    held_out = [case for case in opgauge.load_cases(traces) if int(case.id, 16) % 2 and name_of(case.op) in TRACED]
    held_out = [case for case in held_out if case.op != "aten.sum.default"]
    out.mkdir(parents=True, exist_ok=True)
    cudnn = random.Random(0).sample(list(filter(None, map(as_cudnn, held_out))), 2 * CASES_EACH)
    (out / "cudnn.txt").write_text("".join(f"Operator: {op}\ncnt: 1, {args}\n" for op, args in cudnn))
    return [*opgauge.load_cases("starter", out / "cudnn.txt"), *drawn(held_out, TRACED, CASES_EACH)]


def main(traces: str, out: Path, compiled_each: int) -> None:
    cases = library_cases(traces, out)
    own = by_operator(opgauge.run(cases, device="cuda", edge=False, out=out / "library"))
    print_table(own)

    options = {"kernels": "compile", "device": "cuda", "edge": False, "workers": os.cpu_count(), "timeout": 600}
    peers = by_operator(opgauge.run(drawn(cases, COMPILED, compiled_each), out=out / "compile", **options))
    print("| Operator | Cases | Library over the floor | torch.compile over the floor | Its host time, us |")
    for name, results in peers.items():
        ids = {result.case_id for result in results}
        ours = geometric_mean(result.timing.over_floor for result in own[name] if result.case_id in ids)
        theirs = geometric_mean(result.timing.over_floor for result in results)
        host = geometric_mean(result.timing.kernel_host_s for result in results)
        print(f"| {name} | {len(results)} | {ours:.2f} | {theirs:.2f} | {host * 1e6:.0f} |")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 6)
