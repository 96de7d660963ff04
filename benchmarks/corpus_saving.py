"""How much of ATen's time over the corpus the library saves, weighted by calls. Needs a GPU.

usage: python benchmarks/corpus_saving.py TRACES OUT [CASES]

The cases are a random sample of those whose id is odd, on which nothing was tuned. Wherever the library has a kernel
that passes, that kernel counts, even if it is the slower. Every other case counts with ATen's time on both sides.
"""

import random
import sys
from collections import Counter
from pathlib import Path

import opgauge


def sample_of(traces: str, count: int) -> list[opgauge.Case]:
    return random.Random(0).sample([case for case in opgauge.load_cases(traces) if int(case.id, 16) % 2], count)


def main(traces: str, out: Path, count: int) -> None:
    cases, options = sample_of(traces, count), {"device": "cuda", "edge": False}
    own = opgauge.run(cases, out=out / "library", **options)
    print(dict(Counter(result.status for result in own)), "on", own[0].hardware, flush=True)
    timings = {result.case_id: result.timing for result in own if result.timing}
    others = opgauge.run(
        [case for case in cases if case.id not in timings], kernels="aten", out=out / "aten", **options
    )
    stock = {result.case_id: result.timing for result in others if result.timing} | timings
    whole_s = sum(case.count * stock[case.id].baseline_s for case in cases if case.id in stock)
    saved: Counter[str] = Counter()
    for case in cases:
        if timing := timings.get(case.id):
            saved[case.op] += case.count * (timing.baseline_s - timing.kernel_s) / whole_s
    for op, share in saved.most_common():
        print(f"{op}: {share:.1%}")
    print(f"of {len(stock):,} timed cases, {len(timings):,} have a kernel, which saves {saved.total():.1%} in all")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 2400)
