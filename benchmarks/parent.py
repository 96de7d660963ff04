"""A benchmark of the parent's peak memory and its processor time for each job, as the number of cases grows.

usage: python benchmarks/parent.py SOURCE COPIES

The parent is the real command. Its workers are stand-ins that answer at once, with a GPU job's messages and samples,
since judging ten times the corpus would take an hour and show nothing more about the parent.
"""

import random
import resource
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing.connection import Connection
from pathlib import Path

import opgauge
from opgauge.cli import main as command
from opgauge.records.job import Environment, Phase
from opgauge.records.result import Outcome, Timing
from opgauge.workers import process, protocol

ROUNDS = 24
PHASES = (Phase.WAITING, Phase.REFERENCE, Phase.COMPARE, Phase.KERNEL, Phase.COMPARE, Phase.WAITING, Phase.TIMING)


def answer_at_once(channel: Connection) -> None:
    setup = protocol.decode_setup(channel.recv_bytes())
    environment = Environment(device="cpu", hardware="stand-in", timer="none", details={})
    channel.send_bytes(protocol.encode(protocol.Ready(environment, setup.workers, setup.lock)))
    sides = ("kernel", "baseline", "floor", "kernel_host", "baseline_host")
    samples = {side: [random.randrange(4000, 90000) / 1e9 for _ in range(ROUNDS)] for side in sides}
    figures = {name: random.random() for name in Timing.__struct_fields__ if name.endswith(("_s", "_low", "_high"))}
    timing = Timing(**figures, speedup=1.0, verdict="same", nbytes=10**7, flops=10**7, bound="memory", samples=samples)
    while channel.recv_bytes():
        for phase in PHASES:
            channel.send_bytes(protocol.encode(protocol.PhaseStarted(phase)))
        finished = protocol.AttemptEnded(Outcome(status="passed", timing=timing), cause=None, is_timing_due=False)
        channel.send_bytes(protocol.encode(finished))


def write_copies(source: str, copies: int, folder: Path) -> int:
    """Writes copies of the cases, and returns their number. Copies differ by a keyword, which a stand-in ignores."""
    cases = opgauge.load_cases(source)
    for copy in range(copies):
        with (folder / f"model_{copy}.txt").open("w") as file:
            for case in cases:
                head, _, keywords = case.args.rpartition("{")
                file.write(f"Operator: {case.op}\ncnt: {case.count}, {head}{{'copy': {copy}, {keywords}\n")
    return copies * len(cases)


def main(source: str, copies: int) -> None:
    process._LAUNCH = process._LAUNCH.replace(
        "from opgauge.workers.launcher",
        "import parent, opgauge.workers.worker as w; w.serve = parent.answer_at_once; from opgauge.workers.launcher",
    )
    with tempfile.TemporaryDirectory() as folder:
        jobs = write_copies(source, copies, Path(folder))
        began = time.process_time()
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            options = ["--kernels", "aten", "--no-edge", "--workers", "2", "--out", f"{folder}/run"]
            command(["run", folder, *options], standalone_mode=False)
        seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{jobs:,} jobs: {seconds / jobs * 1e3:.2f} ms of processor time each, and at most {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
