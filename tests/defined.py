"""Judges kernels against definitions in this process, which spares each test the start of a worker."""

import textwrap
from contextlib import closing

from support import confined, runtime

from opgauge.definitions.finding import definitions_at
from opgauge.definitions.lister import listed
from opgauge.definitions.listing import cases_of
from opgauge.definitions.loading import load_definition
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.definitions import Definitions
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.kernels.selection import KernelSet
from opgauge.runs.jobs import Scope, plan_jobs, result_of
from opgauge.workers.device_workers import JobOutcome

IMPORTS = "import math\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def write_python(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(IMPORTS + textwrap.dedent(source))
    return path


def cases_at(source, scratch):
    found = (definition for _, definition in definitions_at(source))
    return [case for each in found for case in cases_of(each, listed(load_definition(each, scratch)), str(source))]


def judge_files(source, kernels, scratch, *, device="cpu", timing=False, edge=False, only=None, limits=None, **scope):
    """Gives the rows of a run. `only` chooses among the cases."""
    cases, on, rows = list(filter(only, cases_at(source, scratch / "listing"))), runtime(device), []
    assigned = KernelSet(kernels, cases=cases).assign_any(case.op for case in cases)
    jobs = plan_jobs(cases, assigned, Scope(timing=timing, edge=edge, **scope))
    for number, kernel in enumerate(dict.fromkeys(job.kernel for job in jobs)):
        definitions = Definitions(on, scratch / f"worker-{number}")
        unconfined = closing(InProcessCandidate(kernel, on, scratch / f"worker-{number}"))
        with confined(kernel, limits) if limits else unconfined as candidate:
            for job in (job for job in jobs if job.kernel == kernel):
                announced = [job.case.args]
                outcome = Trial(job, candidate, on, Progress(on, announce=announced.append), definitions).judge()
                rows += result_of(JobOutcome(job, outcome, announced[-1]), on.environment()).rows()
    return rows


def judge_defined(folder, definition, kernel, **options):
    """`kernel` is the text of a file that defines `kernel` or `ModelNew`, or is the name of a peer."""
    source = write_python(folder / "op.py", definition)
    if kernel not in ("aten", "compile"):
        alias = "" if "ModelNew" in kernel else "\nop_kernel_impl = kernel\n"
        kernel = write_python(folder / "op" / "op_implementation_v1.py", textwrap.dedent(kernel) + alias)
    return judge_files(source, kernel, folder / "scratch", **options)


def troubles(rows):
    return [f"{row.op} {row.edge} {row.args}: {row.status}: {row.message}" for row in rows if row.status != "passed"]


def failures(rows):
    return [row for row in rows if row.failed]
