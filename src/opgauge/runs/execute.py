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
from opgauge.model.result import Result
from opgauge.model.summary import Summary
from opgauge.runs.kernels import KernelSet
from opgauge.store import RunWriter, without_samples
from opgauge.workers.pool import Pool, usual_workers
from opgauge.workers.protocol import Setup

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
    # None leaves it to the device.
    workers: int | None
    warm_cache: bool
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
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise OpgaugeError(f"the number of workers must be from 1 to {MAX_WORKERS}")
        if not -(2**63) <= self.seed < 2**63:
            raise OpgaugeError("the seed must fit in 64 bits")


def execute(
    cases: Sequence[Case], options: Options, progress: Progress = lambda *_: None, *, samples: bool = False
) -> Summary:
    """The folder always gets the raw samples, but the summary only with `samples`, since they fill the memory."""
    if not cases:
        raise OpgaugeError("nothing to judge: no case is left after the filters")
    kernels, folder = KernelSet(options.kernels), Path(options.out)
    ops = dict.fromkeys(case.op for case in cases)
    assigned = kernels.assign(ops)
    if not assigned:
        named = ", ".join(list(ops)[:5]) + (", ..." if len(ops) > 5 else "")
        raise OpgaugeError(f"nothing to judge: {options.kernels} has no kernel for {named}")
    planned = _jobs(_subjects([case for case in cases if case.op in assigned], options), assigned, options)
    device, kept = kernels.device(options.device), (lambda result: result) if samples else without_samples
    setup = Setup(
        device=device,
        workers=options.workers or usual_workers(device, sum(kernels.runs_on(job.kernel, "cuda") for job in planned)),
        is_exact=options.workers is not None,
        warm_cache=options.warm_cache,
        lock=str(folder.absolute() / "device"),
    )

    with RunWriter(folder) as store, Pool(folder, setup, options.timeout) as pool:
        environment = pool.environment()
        jobs = {job.key(environment): job for job in planned if kernels.runs_on(job.kernel, environment.device)}
        if not jobs:
            raise OpgaugeError(
                f"nothing to judge: {options.kernels} has no {environment.device} kernel for these cases"
            )
        results = {key: kept(result) for key, result in store.plan(cases, jobs) if _still_holds(result, options)}
        resumed, failed = sum(not each.moot for each in results.values()), sum(each.failed for each in results.values())
        progress(len(results), len(jobs), failed)
        described = environment.described()
        for job, outcome, args, _ in pool.judge([job for key, job in jobs.items() if key not in results]):
            key, command = job.key(environment), _command(job, environment, kernels, options)
            result = Result(
                **msgspec.structs.asdict(outcome),
                case_id=job.case.id,
                op=job.case.op,
                args=args,
                edge=job.edge,
                kernel=job.kernel.name,
                seed=options.seed,
                device=environment.device,
                hardware=environment.hardware,
                environment=described,
                reproduce=command,
            )
            store.add(key, job, result, environment)
            results[key] = kept(result)
            failed += outcome.failed
            progress(len(results), len(jobs), failed)

    return Summary(
        results=[results[key] for key in jobs if not results[key].moot],
        cases=cases,
        ops_with_kernel={job.case.op for job in jobs.values()},
        moot=sum(result.moot for result in results.values()),
        environment=environment,
        folder=str(folder),
        resumed=resumed,
    )


def _jobs(subjects: list[tuple[Case, str | None]], assigned: dict[str, list[Kernel]], options: Options) -> list[Job]:
    """Kernel by kernel, which is the order of the results too."""
    settings = Settings(seed=options.seed, timing=options.timing)
    by_kernel: dict[Kernel, list[Job]] = {}
    for case, edge in subjects:
        for kernel in assigned[case.op]:
            by_kernel.setdefault(kernel, []).append(Job(case=case, kernel=kernel, settings=settings, edge=edge))
    return [job for jobs in by_kernel.values() for job in jobs]


def _subjects(cases: Sequence[Case], options: Options) -> list[tuple[Case, str | None]]:
    bases = choose_bases(cases) if options.edge else []
    if isinstance(options.edge, str):
        if not bases:
            raise OpgaugeError("nothing to judge: edge cases need a case whose tensors are drawn and not empty")
        return [(base, options.edge) for base in bases]
    names = edge_names(dtypes=options.other_dtypes, huge=options.huge)
    return [*((case, None) for case in cases), *((base, name) for base in bases for name in names)]


def _still_holds(result: Result, options: Options) -> bool:
    """A longer timeout gives the jobs that ran out of time another try, and leaves the rest alone."""
    return not options.rerun and (result.timeout_s is None or result.timeout_s >= options.timeout)


def _command(job: Job, environment: Environment, kernels: KernelSet, options: Options) -> str:
    """Judges this one job again."""
    command = ["opgauge", "run", job.case.source, "--case", job.case.id, "--kernels", kernels.argument_for(job.kernel)]
    command += ["--device", environment.device, "--seed", str(options.seed)]
    command += [] if options.timeout == DEFAULT_TIMEOUT_S else ["--timeout", f"{options.timeout:g}"]
    command += ["--edge", job.edge] if job.edge else ["--no-edge"]
    command += [] if options.timing else ["--no-timing"]
    command += ["--warm-cache"] if options.warm_cache else []
    return shlex.join([*command, "--rerun"])
