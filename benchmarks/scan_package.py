"""The library's Scan package beside another package and a copy, in one run. Its times mean something only on a GPU.

usage: python benchmarks/scan_package.py PACKAGE

The cases are the starter suite's 11, which are the bench.json of Hugging Face's Scan. PACKAGE is a folder, or a name
such as hf://kernels/webgpu-kernels/ai.onnx.Scan@v1. The copy moves as many bytes as the case reads and writes.
"""

import sys
import tempfile
from statistics import geometric_mean

import opgauge

OURS = "ai__onnx__Scan_implementation_wgsl"


def main(other: str) -> None:
    cases = opgauge.load_cases("starter", ops="Scan")
    # A new run folder, so that no time comes from an earlier run.
    with tempfile.TemporaryDirectory() as out:
        results = opgauge.run(cases, kernels=["library", other], device="webgpu", edge=False, out=out)
    if untimed := [each for each in results if each.status != "passed" or each.timing is None]:
        sys.exit("\n".join(f"{each.status}: {each.kernel} on {each.args}: {each.message}" for each in untimed))
    ours = {each.case_id: each for each in results if each.kernel == OURS}
    theirs = {each.case_id: each for each in results if each.kernel != OURS}
    if not len(ours) == len(theirs) == len(cases) == len(results) / 2:
        sys.exit(f"{other} must be one package for ai.onnx.Scan, in a folder that is not named {OURS}")

    print(f"On {results[0].hardware}:\n")
    print("| Case | Our variant | Ours, us | Their variant | Theirs, us | Speedup | Over the copy |")
    speedups, over_copy = {}, {}
    for case in cases:
        own, rival = ours[case.id], theirs[case.id]
        speedups[case.name] = rival.timing.kernel_s / own.timing.kernel_s
        over_copy[case.name] = own.timing.over_floor
        times = " | ".join(f"{each.variant} | {each.timing.kernel_s * 1e6:.1f}" for each in (own, rival))
        print(f"| {case.name} | {times} | {speedups[case.name]:.2f} | {over_copy[case.name]:.2f} |")
    print()
    for title, ratios, worst in (("Speedup over the other", speedups, min), ("Time over the copy", over_copy, max)):
        name = worst(ratios, key=ratios.get)
        print(f"{title}: geometric mean {geometric_mean(ratios.values()):.2f}; worst {ratios[name]:.2f}, on {name}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
