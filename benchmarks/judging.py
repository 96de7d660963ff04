"""How fast ATen is judged and timed against itself, and how often that gives a false verdict.

usage: python benchmarks/judging.py SOURCE [FILTERS and other options of `opgauge run`]

With `--kernels`, it judges those in ATen's place. The start is included, and there are no edge cases. For what a
user's kernel costs, give `--ops add.Tensor --kernels benchmarks/user_kernel`.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from statistics import fmean, quantiles

import psutil

import opgauge


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments[arguments.index("--out") + 1] if "--out" in arguments else scratch
        command = [sys.executable, "-m", "opgauge", "run", "--no-edge", "--out", folder]
        command += [] if "--kernels" in arguments else ["--kernels", "aten"]
        began, peak = time.perf_counter(), 0
        parent = psutil.Popen([*command, *arguments], stdout=subprocess.DEVNULL)
        while parent.poll() is None:
            peak = max(peak, parent.memory_info().rss)
            time.sleep(0.1)
        seconds, results = time.perf_counter() - began, opgauge.load_results(folder)
    each_ms = seconds / len(results) * 1e3
    print(f"{len(results):,} cases on {results[0].hardware} in {seconds:.0f} s: {each_ms:.1f} ms each")
    print(f"the parent's peak memory: {peak / 1e6:.0f} MB")
    warnings = Counter(kind for result in results for kind in result.warnings)
    print(dict(Counter(result.status for result in results)), f"warnings: {dict(warnings)}; timer: {results[0].timer}")
    timings = [result.timing for result in results if result.timing and result.timing.speedup]
    verdicts = Counter(timing.verdict for timing in timings)
    errors = [abs(timing.speedup - 1) for timing in timings]
    print(f"{len(timings):,} speedups, from {fmean(len(each.samples['kernel']) for each in timings):.0f} rounds each")
    if "--kernels" in arguments:
        print(dict(verdicts))
        return
    print(dict(verdicts), f"false verdicts: {(verdicts['faster'] + verdicts['slower']) / len(timings):.2%}")
    print(f"within 3% of 1: {fmean(error <= 0.03 for error in errors):.2%}")
    print(f"95th percentile of the error: {quantiles(errors, n=20)[-1]:.2%}")
    print(f"intervals that hold 1: {fmean(each.speedup_low <= 1 <= each.speedup_high for each in timings):.2%}")


if __name__ == "__main__":
    main(sys.argv[1:])
