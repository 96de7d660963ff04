"""What a run says about a kernel: whether it may be installed, and on which cases it won."""

from collections import defaultdict
from pathlib import Path

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Kernel
from opgauge.records.result import Result, Timing
from opgauge.store import read_results_by_digest

# What a call costs the host for passing through Python in the dispatcher. benchmarks/training.py measures it.
DISPATCH_S = 10e-6


class Evidence:
    """Only results from this `hardware` count."""

    def __init__(self, run: Path, device: str, hardware: str) -> None:
        self._results: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
        self._is_cpu = device == "cpu"
        found = set()
        for digest, result in read_results_by_digest(run):
            found.add(f"{result.hardware} ({result.device})")
            if (result.device, result.hardware) == (device, hardware):
                self._results[result.op, result.kernel, digest].append(result)
        if not self._results:
            others = f", only from {', '.join(sorted(found))}" if found else ""
            raise OpgaugeError(f"{run}: the run has no results from {hardware} ({device}){others}")

    def objection(self, op: str, kernel: Kernel) -> str | None:
        """Why the kernel must not be installed."""
        results = self._results.get((op, kernel.name, kernel.digest))
        if not results:
            was_judged = any(key[:2] == (op, kernel.name) for key in self._results)
            return "it has changed since the run" if was_judged else "the run did not judge it"
        if failed := sum(result.failed for result in results):
            return f"it failed {failed} of its {len(results)} jobs"
        return None if self.wins(op, kernel) else "it won no case with the host's time counted"

    def wins(self, op: str, kernel: Kernel) -> dict[str, float]:
        """The arguments of the cases that it won, each with what a call then costs."""
        timed = [(each.args, each.timing) for each in self._results[op, kernel.name, kernel.digest] if each.timing]
        return {args: cost for args, timing in timed if (cost := _winning_cost(timing, self._is_cpu)) is not None}


def _winning_cost(timing: Timing, is_cpu: bool) -> float | None:
    """On a GPU the host and the device work side by side, so a call costs the longer of their times."""
    if timing.verdict != "faster" or timing.baseline_s is None:
        return None
    if is_cpu:
        own_s, stock_s = timing.kernel_s + DISPATCH_S, timing.baseline_s
    elif timing.kernel_host_s is None or timing.baseline_host_s is None:
        return None
    else:
        own_s = max(timing.kernel_s, timing.kernel_host_s + DISPATCH_S)
        stock_s = max(timing.baseline_s, timing.baseline_host_s)
    return own_s if own_s < stock_s else None
