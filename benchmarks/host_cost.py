"""What judging one tiny case costs the host, for ATen and for a user's kernel: CPU time, operators and waits.

usage: python benchmarks/host_cost.py [cpu|cuda]

It takes 16 rounds of every case, and checks them as it would on a GPU.
There, each of these operators is at least one launch, and each wait leaves the device idle.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opgauge
from opgauge import stats
from opgauge.judge.accuracy import compare
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.progress import Progress
from opgauge.judge.timing import measurement
from opgauge.judge.trial import Trial
from opgauge.kernels.snapshot import kernel_from_source
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.runtimes import open_runtime

ROUNDS = 16
REPEATS = 5
USERS = Path(__file__).parent / "user_kernel" / "add__Tensor" / "add__Tensor_implementation_sub.py"
WAITS = ("_local_scalar_dense", "equal", "allclose", "nonzero")


class Counts(TorchDispatchMode):
    """Counts the operators that compute, and those that give the host a value."""

    operators = waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        self.operators += not (func.is_view or "empty" in name or name in ("set_", "_local_scalar_dense"))
        self.waits += name in WAITS
        return func(*args, **kwargs or {})

    def counted(self, method):
        """On a CPU, `tolist` and `cpu` reach no operator."""

        def counting(tensor):
            self.waits += 1
            return method(tensor)

        return counting


def judge(cases: list[opgauge.Case], candidate: InProcessCandidate) -> tuple[float, float]:
    """The CPU time, in ms for each case, of checking and of timing."""
    checking_s = timing_s = 0.0
    for case in cases:
        job = Job(case=case, kernel=candidate.kernel, settings=Settings(seed=0, timing=True))
        trial, began = Trial(job, candidate, candidate.runtime, Progress(candidate.runtime)), time.process_time()
        outcome, checked = trial.check(), time.process_time()
        if (outcome := outcome or trial.time()).status != "passed":
            sys.exit(outcome.message)
        checking_s, timing_s = checking_s + checked - began, timing_s + time.process_time() - checked
    return checking_s / len(cases) * 1e3, timing_s / len(cases) * 1e3


def main(scratch: Path, device: str) -> None:
    lines = (f"cnt: 1, ((T([{rows}, 520], f16), T([{rows}, 520], f16)), {{}})\n" for rows in range(8, 24))
    (scratch / "cases.txt").write_text("Operator: aten.add.Tensor\n" + "".join(lines))
    cases, runtime = opgauge.load_cases(scratch / "cases.txt"), open_runtime(device)
    runtime.has_slow_waits = True
    kernels = {"aten": Kernel(name="aten"), "a user's": kernel_from_source("add__Tensor/k.py", USERS.read_bytes())}
    for name, kernel in kernels.items():
        candidate, counts = InProcessCandidate(kernel, runtime, scratch), Counts()
        checking_ms, timing_ms = map(min, zip(*(judge(cases, candidate) for _ in range(REPEATS)), strict=True))
        fetches = {each: counts.counted(getattr(torch.Tensor, each)) for each in ("tolist", "cpu")}
        with mock.patch.multiple(torch.Tensor, **fetches), counts:
            judge(cases[:1], candidate)
        print(f"{name}: checking {checking_ms:.1f} ms, timing {timing_ms:.1f} ms;", end=" ")
        print(f"{counts.operators} operators, {counts.waits} waits")


if __name__ == "__main__":
    with (
        TemporaryDirectory() as folder,
        mock.patch.object(stats, "is_clear", lambda kernel, *_: len(kernel) >= ROUNDS),
        mock.patch.object(compare, "WAITED_FOR", ("cpu", "cuda")),
        mock.patch.object(measurement, "BUDGET_S", 1e6),
    ):
        main(Path(folder), sys.argv[1] if sys.argv[1:] else "cpu")
