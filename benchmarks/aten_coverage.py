"""What a run of `--kernels aten` did not plainly pass, as docs/method/measurements.md lists it.

usage: python benchmarks/aten_coverage.py RUN
"""

import sys
from collections import Counter

import opgauge


def main(folder: str) -> None:
    results = opgauge.load_results(folder)
    print(dict(Counter(result.status for result in results)), "on", {result.hardware for result in results})
    for result in results:
        if result.status != "passed":
            print(result.status, result.op, result.case_id, result.message[:200])
    cases = Counter(result.op for result in results)
    misses = Counter(result.op for result in results if "accuracy" in result.warnings)
    print(f"the baseline misses the bound on {misses.total()} cases, {misses.total() / len(results):.2%}")
    for op, count in misses.most_common():
        print(f"  {op}: {count} of {cases[op]}")


if __name__ == "__main__":
    main(sys.argv[1])
