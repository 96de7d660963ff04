"""The most memory that judging a large case takes, as a multiple of the bytes of its inputs and outputs.

usage: python benchmarks/size.py cpu|cuda [BATCH]

Each case is checked and timed with a user's kernel, first whole and then with so little memory free that it must be
cut, or judged in the host's memory. Only the device's memory is counted.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import opgauge
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.kernels.snapshot import kernel_from_source
from opgauge.records.job import Job, Settings
from opgauge.runtimes import open_runtime

# Each is an operator, its arguments for a batch of N, its output's bytes for a batch of 1, and a kernel.
SUBJECTS = [
    ("relu.default", "T([N, 1024, 1024], f16),", 2 * 1024 * 1024, "x: x.clamp_min(0)"),
    ("relu_.default", "T([N, 1024, 1024], f16),", 2 * 1024 * 1024, "x: x.clamp_min_(0)"),
    ("sum.dim_IntList", "T([N, 1024, 1024], f32), [2]", 4 * 1024, "x, _: x @ x.new_ones(1024)"),
    (
        "_adaptive_avg_pool2d_backward.default",
        "T([N, 256, 1, 1], f16), T([N, 256, 56, 56], f16)",
        2 * 256 * 56 * 56,
        "g, x: (g / 3136).expand_as(x).contiguous()",
    ),
    # This cannot be cut, so on a GPU it goes to the host, and on a CPU it is skipped.
    ("mean.default", "T([N, 1024, 1024], f32),", 0, "x: x.sum() / x.numel()"),
]


def main(device: str, batch: int) -> None:
    runtime = open_runtime(device)
    for op, args, output_bytes, body in SUBJECTS:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "case.txt")).write_text(
                f"Operator: aten.{op}\ncnt: 1, (({args.replace('N', str(batch))}), {{}})\n"
            )
            [case] = opgauge.load_cases(file)
            kernel = kernel_from_source("op/kernel.py", f"op_kernel_impl = lambda {body}".encode())
            job = Job(case=case, kernel=kernel, settings=Settings(seed=0, timing=True))
            for way, free in (("whole", runtime.free_bytes()), ("cramped", 4 * case.nbytes)):
                with (
                    closing(InProcessCandidate(kernel, runtime, Path(scratch))) as candidate,
                    mock.patch.object(runtime, "free_bytes", return_value=free),
                ):
                    trial, ended = Trial(job, candidate, runtime, Progress(runtime)), []
                    peak = runtime.peak_bytes(lambda trial=trial, ended=ended: ended.append(trial.judge()))
                nbytes = case.nbytes + output_bytes * batch
                print(
                    f"{op}, {nbytes / 1e6:,.0f} MB, {way}: {peak / nbytes:.1f}x, {ended[0].status} {ended[0].message}"
                )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 48)
