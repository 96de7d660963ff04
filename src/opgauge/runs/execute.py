"""Carries out a run."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opgauge.kernels.selection import Choice, KernelSet
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job
from opgauge.records.ranking import with_ranks
from opgauge.records.result import Result
from opgauge.records.summary import Summary
from opgauge.runs.jobs import Scope, listed_cases, plan_jobs, result_of
from opgauge.runs.reproduce import has_lost_its_kernel, reproduce_command
from opgauge.store import RunWriter, without_samples
from opgauge.workers.options import WorkerOptions
from opgauge.workers.placement import start_workers
from opgauge.workers.pool import JOBS_WORTH_A_WORKER, Pool

log = logging.getLogger(__name__)

DEFAULT_OUT = "opgauge-run"
# A job for ATen's own operator compiles nothing and calls it once, so it is this share of a usual job's work.
STOCK_CALL_WEIGHT = 1 / 6

# Is told the number of finished jobs, of all jobs, and of failed ones.
Progress = Callable[[int, int, int], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a run judges, where, and into which folder."""

    kernels: Sequence[Choice]
    out: str | os.PathLike[str]
    scope: Scope
    worker_options: WorkerOptions
    rerun: bool = False
    ray: str | None = None
    # Is told the jobs that are left to judge and the device, before the first of them starts.
    on_start: Callable[[Sequence[Job], str], None] = lambda *_: None


def execute(
    chosen: Iterable[Case], options: Options, progress: Progress = lambda *_: None, *, samples: bool = False
) -> Summary:
    """The folder always gets the raw samples, but the summary only with `samples`, since they fill the memory."""
    cases = listed_cases(chosen)
    kernels, folder = KernelSet(*options.kernels, is_remote=options.ray is not None, cases=cases), Path(options.out)
    planned = plan_jobs(cases, kernels.assign_any(case.op for case in cases), options.scope)
    if unused := kernels.unused_folders({case.op for case in cases}):
        log.warning("not judged, since no case is for them: %s", unused)
    worker_options = replace(
        options.worker_options,
        device=kernels.device(options.worker_options.device),
        worthwhile_workers=_worthwhile_workers(job for job in planned if kernels.runs_on(job.kernel, "cuda")),
        expects_triton=any(kernel.mentions_triton for kernel in {job.kernel for job in planned}),
    )
    kept = (lambda result: result) if samples else without_samples

    with RunWriter(folder) as store, start_workers(worker_options, options.ray, folder) as devices:
        pool = Pool(devices)
        environments = pool.open()
        device = environments[0].device
        jobs = _by_key([job for job in planned if kernels.runs_on(job.kernel, device)], environments, store)
        if not jobs:
            raise OpgaugeError(f"nothing to judge: {kernels} has no {device} kernel for these cases")
        ops = {case.op for case in cases}
        store.supersede_kernels(
            lambda result: result.op in ops and has_lost_its_kernel(result.reproduce),
            sparing={job.kernel.name for job in planned},
        )
        results = {key: kept(result) for key, result in store.plan(cases, jobs) if _still_holds(result, options)}
        resumed, failed = (
            sum(len(each.rows()) for each in results.values()),
            sum(each.failed for each in results.values()),
        )
        left = [job for key, job in jobs.items() if key not in results]
        options.on_start(left, device)
        progress(len(results), len(jobs), failed)
        pool.add(left)
        for judged, environment in pool.outcomes():
            job = judged.job
            result = result_of(
                judged,
                environment,
                partial(
                    reproduce_command, device=environment.device, run=folder, options=worker_options, ray=options.ray
                ),
            )
            store.add(job, result, environment)
            results[next(key for key in map(job.key, environments) if key in jobs)] = kept(result)
            failed += result.failed
            progress(len(results), len(jobs), failed)

    return Summary(
        results=with_ranks([row for key in jobs for row in results[key].rows()]),
        cases=cases,
        ops_with_kernel={job.case.op for job in jobs.values()},
        moot=sum(result.moot for result in results.values()),
        folder=str(folder),
        resumed=resumed,
        has_references=device == "cpu" and any(job.kernel.selector == "library" for job in jobs.values()),
    )


def _worthwhile_workers(jobs: Iterable[Job]) -> int:
    def work(job: Job) -> float:
        is_stock_call = job.kernel.name == "aten" and job.kernel.is_peer and job.case.definition is None
        return job.weight * (STOCK_CALL_WEIGHT if is_stock_call else 1)

    return int(sum(map(work, jobs)) / JOBS_WORTH_A_WORKER)


def _by_key(jobs: Sequence[Job], environments: Sequence[Environment], store: RunWriter) -> dict[str, Job]:
    """Where the devices differ, a result from any of them will do."""
    first, *others = environments
    current = store.current_keys() if others else set()
    return {next((key for key in map(job.key, others) if key in current), None) or job.key(first): job for job in jobs}


def _still_holds(result: Result, options: Options) -> bool:
    """A longer timeout gives the jobs that ran out of time another try, and leaves the rest alone.

    A definition may have been broken by something outside its files, such as a package that was missing.
    """
    return not (options.rerun or result.is_definition_broken) and (
        result.timeout_s is None or result.timeout_s >= options.worker_options.timeout
    )
