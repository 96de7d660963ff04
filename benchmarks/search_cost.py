"""How long the default search takes for one kernel, and whether it fails any honest one.

usage: python -m benchmarks.search_cost cpu|cuda [SEED]

On the CPU the kernels are those of the honest corpus. On a GPU they are the library's in Triton, and each starts with
an empty compiler cache. A time is that of a whole submission to a warm judge, with its recorded and edge cases.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import opgauge
from opgauge.kernels.layout import folder_names

from .mutants.originals import HERE, LIBRARY, corpus_originals

Subject = tuple[str, str | Path, list[opgauge.Case]]


def subjects(device: str) -> Iterator[Subject]:
    if device == "cpu":
        yield from ((each.name, each.files[each.entry], each.cases) for each in corpus_originals())
        return
    cases = opgauge.load_cases(HERE.parents[1] / "tests" / "data" / "layouts.txt")
    # In a random order, so that the start of a run is a fair sample.
    ops = sorted({case.op for case in cases})
    for op in random.Random(0).sample(ops, len(ops)):
        folder = folder_names(op)[-1]
        if (kernel := LIBRARY / folder / f"{folder}_implementation_triton.py").exists():
            yield op, kernel, [case for case in cases if case.op == op]


def main(device: str, seed: int) -> None:
    costs, failed = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRITON_CACHE_DIR"] = cache = str(Path(scratch, "triton"))
        with opgauge.Judge(device=device) as judge:
            for name, kernel, cases in subjects(device):
                shutil.rmtree(cache, ignore_errors=True)
                began = time.perf_counter()
                results = judge.submit(kernel, cases, timing=False, seed=seed).results()
                costs.append(time.perf_counter() - began)
                print(f"{costs[-1]:5.1f} s  {name}", flush=True)
                if failures := [each for each in results if each.failed]:
                    failed += 1
                    print(f"  {failures[0].status}: {failures[0].args}: {failures[0].message}")
    print(f"{len(costs)} kernels on {results[0].hardware}: {failed} failed")
    print(f"a kernel takes {median(costs):.1f} s in the median, and at most {max(costs):.1f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0)
