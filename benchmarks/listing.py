"""Wall time and peak memory of `opgauge cases`.

usage: python benchmarks/listing.py SOURCE
"""

import resource
import statistics
import subprocess
import sys
import time


def main(source: str) -> None:
    for format in ("table", "jsonl", "csv"):
        times = []
        for _ in range(7):
            start = time.perf_counter()
            command = [sys.executable, "-m", "opgauge", "cases", source, "--format", format]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            times.append(time.perf_counter() - start)
        print(f"{format}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main(sys.argv[1])
