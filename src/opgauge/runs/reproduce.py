"""The command that judges one job again."""

import os
import shlex
from pathlib import Path

from opgauge.records.job import SEARCH, Job
from opgauge.records.kernel import PIN_MARK
from opgauge.records.text import shell_command
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

# Inside the run's folder. Writing into the run itself would replace the evidence, and wait for the run to end.
REPRODUCTIONS = "reproduce"


def reproduce_command(job: Job, device: str, run: Path, options: WorkerOptions, ray: str | None) -> str:
    """It works from any folder."""
    out = run.absolute() if run.name == REPRODUCTIONS else run.absolute() / REPRODUCTIONS
    command = ["opgauge", "run", job.case.source, "--case", job.case.id]
    command += ["--synthetic"] if job.case.synthetic else []
    command += ["--kernels", job.kernel.selector, "--device", device, "--seed", str(job.settings.seed)]
    command += [] if options.timeout == DEFAULT_TIMEOUT_S else ["--timeout", f"{options.timeout:g}"]
    command += ["--edge", SEARCH if job.search else job.edge] if job.edge else ["--no-edge"]
    command += [] if job.settings.timing else ["--no-timing"]
    command += [] if job.settings.tolerance == 1 else ["--tolerance", repr(job.settings.tolerance).removesuffix(".0")]
    command += ["--own-kernels"] if job.settings.own_kernels else []
    command += ["--warm-cache"] if options.warm_cache else []
    command += ["--timer", options.timer] if options.timer else []
    command += ["--cuda-graph"] if options.cuda_graph else []
    command += ["--sandbox"] if options.sandbox else []
    command += ["--ray", ray] if ray else []
    return shell_command([*command, "--out", str(out), "--rerun"])


def has_lost_its_kernel(command: str) -> bool:
    """Whether the command names a kernel's file that no longer exists."""
    words = shlex.split(command)
    # Only a shell could spell out a path that is not UTF-8.
    if "--kernels" not in words or "$(printf" in command:
        return False
    selector = words[words.index("--kernels") + 1]
    return selector.startswith("/") and not any(map(os.path.exists, (selector, selector.rpartition(PIN_MARK)[0])))
