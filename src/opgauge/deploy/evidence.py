"""What a run says about a kernel: whether it may be installed, and on which cases it won."""

from collections import defaultdict
from pathlib import Path

from opgauge.kernels.early_digest import early_digest
from opgauge.records import policy
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel
from opgauge.records.result import Result, Timing
from opgauge.store import read_results_by_digest

# What a call costs the host for passing through Python in the dispatcher. benchmarks/training.py measures it.
DISPATCH_S = 10e-6


class Evidence:
    """A run's results from this `hardware`.

    A failure counts against a kernel for as long as its content is the same, whatever was judged after it. A win
    counts only if it is the job's latest result.
    """

    def __init__(self, run: Path, device: str, hardware: str) -> None:
        # By operator and the stem of the kernel's file: each result with its kernel's digest.
        self._results: dict[tuple[str, str], list[tuple[str, Result]]] = defaultdict(list)
        self._is_cpu = device == "cpu"
        found = set()
        for digest, result in read_results_by_digest(run):
            found.add(f"{result.hardware} ({result.device})")
            if (result.device, result.hardware) == (device, hardware):
                self._results[result.op, result.kernel.rpartition("/")[2]].append((digest, result))
        if not self._results:
            others = f", only from {', '.join(sorted(found))}" if found else ""
            raise OpgaugeError(f"{run}: the run has no results from {hardware} ({device}){others}")

    def objection(self, op: str, kernel: Kernel) -> str | None:
        """Why the kernel must not be installed."""
        if not (results := self._results_of(op, kernel)):
            return "it has changed since the run" if self._results[op, kernel.name] else "the run did not judge it"
        if failures := policy.ENABLE.failures(results):
            return f"it failed {len(failures)} of its {len(results)} jobs"
        return None if self.wins(op, kernel) else "it won no case with the host's time counted"

    def needed_tolerance(self, op: str, kernel: Kernel) -> float | None:
        """Returns the largest --tolerance under which the kernel passed a job that it would otherwise have failed."""
        results = self._results_of(op, kernel)
        return max((each.tolerance for each in results if "tolerance" in each.warnings), default=None)

    def wins(self, op: str, kernel: Kernel) -> dict[str, float]:
        """The arguments of the cases that it won, each with what a call then costs."""
        latest = {each.args: each.timing for each in self._results_of(op, kernel) if each.edge is None}
        costs = {args: _winning_cost(timing, self._is_cpu) for args, timing in latest.items() if timing}
        return {args: cost for args, cost in costs.items() if cost is not None}

    def _results_of(self, op: str, kernel: Kernel) -> list[Result]:
        digests = {kernel.digest, early_digest(kernel)}
        return [result for digest, result in self._results[op, kernel.name] if digest in digests]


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
