"""Builds case files and kernel directories, and runs the judge as a user would or in this process."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import psutil
from msgspec import structs

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.snapshot import kernel_from_source
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.runs.jobs import Scope, plan_jobs
from opgauge.runtimes import open_runtime

DATA = Path(__file__).parent / "data"
SCAN_PACKAGE = LIBRARY / "ai__onnx__Scan" / "ai__onnx__Scan_implementation_wgsl"
COMMAND = [sys.executable, "-m", "opgauge"]

# Sweeps then take every seed and case, where CI has time only for a sample.
THOROUGH = os.environ.get("OPGAUGE_THOROUGH") == "1"

runtime = cache(open_runtime)


def opgauge(*arguments, cwd=None, env=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}), timeout=600)


def json_rows(*arguments):
    done = opgauge(*arguments, "--format", "jsonl")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def write_trace(path, op, *args):
    path.write_text(f"Operator: {op}\n" + "".join(f"cnt: 1, {each}\n" for each in args))
    return path


def relu_trace(folder, count):
    """Case n is a vector of n elements, so a kernel can tell which job it is in."""
    cases = [f"((T([{size}], f32),), {{}})" for size in range(1, count + 1)]
    return write_trace(folder / "model.txt", "aten.relu.default", *cases)


def kernel_source(function, parameters, body, prelude=""):
    head = f"import ctypes, os, signal, subprocess, sys, time\nimport torch\n{textwrap.dedent(prelude)}\n"
    return f"{head}def {function}({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def write_kernel(root, body, *, name="v1", folder="relu", parameters="x", prelude=""):
    path = root / folder / f"{folder}_implementation_{name}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(kernel_source(f"{folder}_kernel_impl", parameters, body, prelude))
    return path


def make_case(op, args):
    collector = CaseCollector()
    collector.add(Row("line 1", op, args), "test")
    return collector.cases()[0]


def judge(
    op, args, parameters=None, body=None, *, prelude="", device="cpu", seed=0, timing=False, edge=None, **settings
):
    """With no body, judges the baseline against itself."""
    kernel = Kernel(name="aten") if body is None else source_kernel(parameters, body, prelude)
    return judge_case(make_case(op, args), kernel, device=device, seed=seed, timing=timing, edge=edge, **settings)


def search(op, args, parameters, body, *, prelude="", device="cpu", seed=0, calls=None):
    """Gives the outcome of each batch and of each further finding."""
    kernel, on = source_kernel(parameters, body, prelude), runtime(device)
    jobs = plan_jobs([make_case(op, args)], {op: [kernel]}, Scope(edge="search", timing=False, seed=seed, search=calls))
    with unconfined(kernel, on) as candidate:
        outcomes = [Trial(job, candidate, on, Progress(on)).judge() for job in jobs]
    return [*outcomes, *(finding.outcome for each in outcomes for finding in each.findings)]


def source_kernel(parameters, body, prelude):
    source = kernel_source("kernel", parameters, body, prelude).encode()
    return structs.replace(kernel_from_source("op/test.py", source), function="kernel")


def judge_case(case, kernel, *, device="cpu", seed=0, timing=False, edge=None, limits=None, **settings):
    """With `limits`, the kernel runs in a sandbox."""
    job = Job(case=case, kernel=kernel, settings=Settings(seed=seed, timing=timing, **settings), edge=edge)
    on = runtime(device)
    with confined(kernel, limits) if limits else unconfined(kernel, on) as candidate:
        return Trial(job, candidate, on, Progress(on)).judge()


@contextmanager
def unconfined(kernel, on):
    with tempfile.TemporaryDirectory() as scratch, closing(InProcessCandidate(kernel, on, Path(scratch))) as candidate:
        yield candidate


@contextmanager
def confined(kernel, limits):
    """This forks the test's process, so it works only on the CPU."""
    from opgauge.judge.candidate.confined.candidate import ConfinedCandidate
    from opgauge.judge.candidate.confined.sandbox import Sandbox, fork_child

    with tempfile.TemporaryDirectory() as scratch, closing(child := fork_child()):
        yield ConfinedCandidate(kernel, Sandbox(child, runtime("cpu"), Path(scratch), limits))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def restore(dump, folder):
    """Makes a run folder from the SQL text of its database."""
    with closing(sqlite3.connect(folder / "results.db")) as database:
        database.executescript(dump)
