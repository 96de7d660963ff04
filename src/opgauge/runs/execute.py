"""Carries out a run."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from opgauge.cases.edges import EDGES, choose_bases, edge_names
from opgauge.model.case import Case
from opgauge.model.errors import OpgaugeError
from opgauge.model.job import Environment, Job, Kernel, Settings
from opgauge.model.result import Outcome, Result
from opgauge.model.summary import Summary
from opgauge.runs.kernels import KernelSet
from opgauge.store import RunWriter
from opgauge.workers.pool import Pool

DEVICES = ("cpu", "cuda", "webgpu")
DEFAULT_OUT = "opgauge-run"
DEFAULT_TIMEOUT_S = 120.0
# The longest wait that the system's poll takes is 24 days.
MAX_TIMEOUT_S = 1e6
MAX_WORKERS = 256

# Is told the number of finished jobs, of all jobs, and of failed ones.
Progress = Callable[[int, int, int], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    kernels: str | os.PathLike[str]
    device: str | None
    out: str | os.PathLike[str]
    timeout: float
    seed: int
    timing: bool
    workers: int
    rerun: bool
    # True for the usual edge cases, False for none, or the name of the only one to judge.
    edge: bool | str
    other_dtypes: bool
    huge: bool

    def __post_init__(self) -> None:
        if self.device not in (None, *DEVICES):
            raise OpgaugeError(f"the device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if isinstance(self.edge, str) and self.edge not in EDGES:
            raise OpgaugeError(f"no edge case is named {self.edge!r}; there are {', '.join(EDGES)}")
        if self.edge is False and (self.other_dtypes or self.huge):
            raise OpgaugeError("other dtypes and huge cases are edge cases, which are turned off")
        if not 0 < self.timeout <= MAX_TIMEOUT_S:
            raise OpgaugeError(f"the timeout must be over 0 and at most {MAX_TIMEOUT_S:,.0f} seconds")
        if not 1 <= self.workers <= MAX_WORKERS:
            raise OpgaugeError(f"the number of workers must be from 1 to {MAX_WORKERS}")
        if not -(2**63) <= self.seed < 2**63:
            raise OpgaugeError("the seed must fit in 64 bits")


def execute(cases: Sequence[Case], options: Options, progress: Progress = lambda *_: None) -> Summary:
    if not cases:
        raise OpgaugeError("nothing to judge: no case is left after the filters")
    kernels, folder = KernelSet(options.kernels), Path(options.out)
    ops = dict.fromkeys(case.op for case in cases)
    assigned = kernels.assign(ops)
    if not assigned:
        named = ", ".join(list(ops)[:5]) + (", ..." if len(ops) > 5 else "")
        raise OpgaugeError(f"nothing to judge: {options.kernels} has no kernel for {named}")

    with (
        RunWriter(folder) as store,
        Pool(folder, device=kernels.device(options.device), workers=options.workers, timeout_s=options.timeout) as pool,
    ):
        environment = pool.environment()
        planned = _jobs(cases, assigned, options)
        jobs = {job.key(environment): job for job in planned if kernels.runs_on(job.kernel, environment.device)}
        if not jobs:
            raise OpgaugeError(
                f"nothing to judge: {options.kernels} has no {environment.device} kernel for these cases"
            )
        results = {key: result for key, result in store.plan(jobs).items() if _still_holds(result, options)}
        resumed, failed = len(results), sum(result.failed for result in results.values())
        progress(resumed, len(jobs), failed)
        for job, outcome, args in pool.judge([job for key, job in jobs.items() if key not in results]):
            key = job.key(environment)
            results[key] = _result(job, outcome, args, environment, kernels.argument_for(job.kernel), options)
            store.add(key, job, results[key], environment)
            failed += outcome.failed
            progress(len(results), len(jobs), failed)

    covered = {job.case.op for job in jobs.values()}
    return Summary(
        results=[results[key] for key in jobs if not results[key].moot],
        moot=sum(result.moot for result in results.values()),
        environment=environment,
        folder=str(folder),
        resumed=resumed,
        without_kernel=[case for case in cases if case.op not in covered],
    )


def _jobs(cases: Sequence[Case], assigned: dict[str, list[Kernel]], options: Options) -> list[Job]:
    """Kernel by kernel, since each kernel gets a fresh worker."""
    settings = Settings(seed=options.seed, timing=options.timing)
    by_kernel: dict[Kernel, list[Job]] = {}
    for case, edge in _subjects([case for case in cases if case.op in assigned], options):
        for kernel in assigned[case.op]:
            by_kernel.setdefault(kernel, []).append(Job(case=case, kernel=kernel, settings=settings, edge=edge))
    return [job for jobs in by_kernel.values() for job in jobs]


def _subjects(cases: Sequence[Case], options: Options) -> list[tuple[Case, str | None]]:
    bases = choose_bases(cases) if options.edge else []
    if isinstance(options.edge, str):
        return [(base, options.edge) for base in bases]
    edges = [
        (base, name) for base in bases for name in edge_names(base.op, dtypes=options.other_dtypes, huge=options.huge)
    ]
    return [*((case, None) for case in cases), *edges]


def _still_holds(result: Result, options: Options) -> bool:
    """A longer timeout gives the jobs that ran out of time another try, and leaves the rest alone."""
    return not options.rerun and (result.timeout_s is None or result.timeout_s >= options.timeout)


def _result(job: Job, outcome: Outcome, args: str, environment: Environment, kernels: str, options: Options) -> Result:
    command = ["opgauge", "run", job.case.source, "--case", job.case.id, "--kernels", kernels]
    command += ["--device", environment.device, "--seed", str(options.seed)]
    command += [] if options.timeout == DEFAULT_TIMEOUT_S else ["--timeout", f"{options.timeout:g}"]
    command += ["--edge", job.edge] if job.edge else ["--no-edge"]
    command += [] if options.timing else ["--no-timing"]
    return Result(
        **msgspec.structs.asdict(outcome),
        case_id=job.case.id,
        op=job.case.op,
        args=args,
        edge=job.edge,
        kernel=job.kernel.name,
        seed=options.seed,
        device=environment.device,
        hardware=environment.hardware,
        reproduce=shlex.join([*command, "--rerun"]),
    )
