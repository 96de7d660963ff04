"""What a run says about a kernel: whether it may be installed, and on which cases it won."""

from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from opgauge.kernels.early_digest import early_digest
from opgauge.records import policy
from opgauge.records.definition import BACKWARD
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel
from opgauge.records.result import Result, Timing
from opgauge.store import read_results_by_digest

# What a call costs the host for passing through Python in the dispatcher. benchmarks/detour.py measures it.
DISPATCH_S = 10e-6
CHANGED = "it has changed since the run"
NO_WIN = "it won no case with the host's time counted"


class Evidence:
    """A run's results from this `hardware` and this version of PyTorch.

    A failure counts against a kernel for as long as its content is the same, whatever was judged after it. A win
    counts only if it is the job's latest result.
    """

    def __init__(self, run: Path, device: str, hardware: str, version: str) -> None:
        # By operator and the stem of the kernel's file: each result with its kernel's digest.
        self._results: dict[tuple[str, str], list[tuple[str, Result]]] = defaultdict(list)
        self._is_cpu = device == "cpu"
        # For the same keys, another version of PyTorch that has results.
        self._other_versions: dict[tuple[str, str], str] = {}
        self._version, found = version, set()
        for digest, result in read_results_by_digest(run):
            found.add(f"{result.hardware} ({result.device})")
            if (result.device, result.hardware) != (device, hardware):
                continue
            key = result.op, result.kernel.rpartition("/")[2]
            if (other := result.environment.get("torch", version)) == version:
                self._results[key].append((digest, result))
            else:
                self._other_versions[key] = other
        if not (self._results or self._other_versions):
            others = f", only from {', '.join(sorted(found))}" if found else ""
            raise OpgaugeError(f"{run}: the run has no results from {hardware} ({device}){others}")

    def objection(self, op: str, kernel: Kernel) -> str | None:
        """Why the kernel must not be installed."""
        if self._results_of(op, kernel):
            return self.failure(op, kernel) or (None if self.wins(op, kernel) else NO_WIN)
        if self._results[op, kernel.name]:
            return CHANGED
        other = self._other_versions.get((op, kernel.name))
        return f"it was judged under PyTorch {other}, not {self._version}" if other else "the run did not judge it"

    def failure(self, op: str, kernel: Kernel, cases: Container[str] | None = None) -> str | None:
        """Counts the jobs that it failed, forward or backward. `cases` limits them to those of some case ids."""
        results = [each for name in (op, op + BACKWARD) for each in self._results_of(name, kernel)]
        results = [each for each in results if cases is None or each.case_id in cases]
        failures = policy.ENABLE.failures(results)
        return f"it failed {len(failures)} of its {len(results)} jobs" if failures else None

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
