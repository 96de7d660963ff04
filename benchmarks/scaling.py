"""A benchmark of untimed jobs a second with one CPU worker and with two, each on one thread, start-up included.

usage: python benchmarks/scaling.py SOURCE SAMPLE
"""

import os
import sys
import tempfile
import time

import opgauge


def main(source: str, sample: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    cases, seconds = opgauge.load_cases(source, max_bytes="2MB", sample=sample), {1: 0.0, 2: 0.0}
    for workers in (1, 2, 2, 1):
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            opgauge.run(cases, kernels="aten", device="cpu", timing=False, edge=False, workers=workers, out=out)
            seconds[workers] += (time.perf_counter() - began) / 2
    one, two = (len(cases) / each for each in seconds.values())
    print(f"{len(cases):,} jobs: {one:.1f} a second with one worker and {two:.1f} with two, which is {two / one:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
