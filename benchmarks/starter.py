"""The library's figures on the starter suite, as docs/performance.md gives them.

usage: python benchmarks/starter.py RUN, where RUN is the folder of an `opgauge run` without filters.
"""

import sys
from statistics import geometric_mean

import opgauge

MEMORY_OPERATORS = ("threshold_backward", "cat", "embedding", "embedding_dense_backward")
GROUPS = {
    **{name: [f"aten.{name}.default"] for name in MEMORY_OPERATORS},
    "those four": [f"aten.{name}.default" for name in MEMORY_OPERATORS],
    "new_zeros, new_ones, new_full": [f"aten.new_{name}.default" for name in ("zeros", "ones", "full")],
    "ai.onnx.Scan": ["ai.onnx.Scan"],
}


def main(folder: str) -> None:
    results = opgauge.load_results(folder)
    passed = sum(result.status == "passed" for result in results)
    print(f"{passed} of {len(results)} passed on {', '.join({result.hardware for result in results})}\n")
    print("| Operator | Cases | Speedup | Least speedup | Over the floor | Worst | Baseline over the floor |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, ops in GROUPS.items():
        timings = [result.timing for result in results if result.op in ops and result.timing]
        speedups, moving = [each.speedup for each in timings], [each for each in timings if each.nbytes]
        over_floor = [each.over_floor for each in moving]
        baseline = geometric_mean(each.baseline_s / each.floor_s for each in moving)
        figures = (geometric_mean(speedups), min(speedups), geometric_mean(over_floor), max(over_floor), baseline)
        print(f"| {name} | {len(timings)} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")


if __name__ == "__main__":
    main(sys.argv[1])
