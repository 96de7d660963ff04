"""A judge that stays warm, for programs that judge many candidates. docs/reference/python.md is its manual."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from msgspec import structs

from opgauge.kernels.layout import SOURCE_SUFFIXES, folder_names
from opgauge.kernels.selection import KernelSet
from opgauge.kernels.snapshot import kernel_from_source
from opgauge.records import policy
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Job
from opgauge.records.kernel import Kernel, Kind
from opgauge.records.ranking import with_ranks
from opgauge.records.result import Outcome, Result, raise_if_broken
from opgauge.report.feedback import USUAL_CHARACTERS, feedback_text
from opgauge.runs.jobs import Scope, listed_cases, plan_jobs, result_of
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions
from opgauge.workers.placement import start_workers
from opgauge.workers.pool import Pool

_NOT_TRIED = Outcome(status="skipped", message="not tried, since another case had failed")


class Submission:
    """One candidate. Iterating gives its results as they finish; everything else waits for all of them."""

    def __init__(self, judge: "Judge | None", jobs: list[Job], fail_fast: bool) -> None:
        # A judge that nothing refers to closes itself.
        self._judge = judge
        self._jobs, self._fail_fast = jobs, fail_fast
        self._finished: dict[Job, list[Result]] = {}
        self._arrived: list[list[Result]] = []
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._is_cancelled = False
        self._callbacks: list[Callable[[], object]] = []

    def __iter__(self) -> Iterator[Result]:
        for position in range(len(self._jobs)):
            with self._changed:
                while position >= len(self._arrived):
                    if self._error is not None:
                        raise self._error
                    self._changed.wait()
            raise_if_broken(self._arrived[position])
            yield from self._arrived[position]

    def results(self) -> list[Result]:
        """In the order of the cases, with the edge cases last."""
        list(self)
        return with_ranks([result for job in self._jobs for result in self._finished[job]])

    def passed(self) -> bool:
        """Whether it passed a recorded case, and was nowhere at fault or delegated. It may decline edge cases."""
        return policy.SUBMISSION.decide(self.results()) is policy.Decision.PASSED and not self._is_cancelled

    def feedback(self, max_characters: int = USUAL_CHARACTERS) -> str:
        """What went wrong, or how fast it is, for a prompt."""
        return feedback_text(self.results(), max_characters)

    def cancel(self) -> None:
        """Kills the candidate and skips its unfinished jobs, so that it has not passed. This does not wait."""
        with self._changed:
            if self._has_ended or self._is_cancelled:
                return
            self._is_cancelled = True
        assert self._judge is not None
        self._judge._dispatcher.cancel(self)

    def __repr__(self) -> str:
        """A notebook shows this, and so does a failed `assert`."""
        is_done = len(self._arrived) == len(self._jobs) and not any(
            each.is_definition_broken for rows in self._arrived for each in rows
        )
        return (
            self.feedback() if is_done else f"<Submission: {len(self._arrived)} of {len(self._jobs)} jobs have ended>"
        )

    @property
    def _has_ended(self) -> bool:
        return len(self._arrived) == len(self._jobs) or self._error is not None

    def _when_ended(self, callback: Callable[[], object]) -> None:
        """Has this called once `results` would not wait. It may run in the dispatcher's thread, so it must be quick."""
        with self._changed:
            self._callbacks.append(callback)
            self._announce()

    def _announce(self) -> None:
        self._changed.notify_all()
        while self._has_ended and self._callbacks:
            self._callbacks.pop()()

    def _add(self, job: Job, result: Result) -> bool:
        """Whether that was its last."""
        with self._changed:
            self._finished[job] = result.rows()
            self._arrived.append(self._finished[job])
            self._announce()
        return len(self._arrived) == len(self._jobs)

    def _abandon(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._announce()


class Judge:
    """Keeps workers ready until `close`, or the end of a `with` block. Any thread may submit."""

    def __init__(
        self,
        *,
        device: str | None = None,
        workers: int | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        warm_cache: bool = False,
        ray: str | None = None,
        own_kernels: bool = False,
        sandbox: bool = False,
    ) -> None:
        self.own_kernels = own_kernels
        worker_options = WorkerOptions(
            device=device, workers=workers, timeout=timeout, warm_cache=warm_cache, sandbox=sandbox
        )
        self._start(worker_options, ray, shares_kernels=True)

    def _start(self, worker_options: WorkerOptions, ray: str | None, *, shares_kernels: bool) -> None:
        self._is_remote = ray is not None
        self._tickets = itertools.count(1)
        with ExitStack() as stack:
            devices = stack.enter_context(start_workers(replace(worker_options, expects_triton=True), ray))
            pool = Pool(devices, stays_warm=True, shares_kernels=shares_kernels)
            self.device = pool.open()[0].device
            self._dispatcher = _Dispatcher(pool)
            stack.callback(self._dispatcher.stop)
            self._closing = weakref.finalize(self, stack.pop_all().close)

    @property
    def _worker_count(self) -> int:
        return self._dispatcher._pool.worker_count

    @property
    def _failure(self) -> BaseException | None:
        """Why it judges no more, as when it is closed or has lost every device."""
        return self._dispatcher._ending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every worker. Submissions that are not finished raise OpgaugeError."""
        self._closing()

    def submit(
        self,
        kernel: str | os.PathLike[str],
        cases: Iterable[Case],
        *,
        language: str = "python",
        seed: int = 0,
        timing: bool = True,
        edge: bool = True,
        other_dtypes: bool = False,
        fail_fast: bool = False,
        search: int | None = None,
        tolerance: float = 1.0,
        own_kernels: bool | None = None,
    ) -> Submission:
        """Returns at once. A string is source text in `language`; a path is a kernel file or directory.

        Where `own_kernels` is not given, the judge's own setting holds.
        """
        distinct = list({case.id: case for case in listed_cases(cases)}.values())
        ops = [case.op for case in distinct]
        found: dict[str, list[Kernel]]
        if isinstance(kernel, str):
            if language not in SOURCE_SUFFIXES:
                raise OpgaugeError(f"the language must be one of {', '.join(SOURCE_SUFFIXES)}, not {language!r}")
            if language == "cuda" and self.device != "cuda":
                raise OpgaugeError(f"CUDA source cannot run on {self.device}")
            source, name = kernel.encode(errors="replace"), f"candidate{SOURCE_SUFFIXES[Kind(language)]}"
            found = {op: [kernel_from_source(f"{folder_names(op)[-1]}/{name}", source)] for op in set(ops)}
        else:
            found = KernelSet(Path(kernel), is_remote=self._is_remote, cases=distinct).assign_any(ops, self.device)
        own_kernels = self.own_kernels if own_kernels is None else own_kernels
        scope = Scope(
            seed=seed,
            timing=timing,
            edge=edge,
            other_dtypes=other_dtypes,
            search=search,
            tolerance=tolerance,
            own_kernels=own_kernels,
        )
        return self._submit(found, distinct, scope, fail_fast=fail_fast)

    def _submit(
        self, found: dict[str, list[Kernel]], cases: list[Case], scope: Scope, *, fail_fast: bool
    ) -> Submission:
        ticket = next(self._tickets)
        assigned = {op: [structs.replace(each, ticket=ticket) for each in kernels] for op, kernels in found.items()}
        jobs = plan_jobs(cases, assigned, scope)
        submission = Submission(self, jobs, fail_fast)
        self._dispatcher.add(ticket, submission)
        return submission


class _Dispatcher:
    """The thread that takes the pool's outcomes to their submissions."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._open: dict[int, Submission] = {}
        self._ending: BaseException | None = None
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._deliver, name="opgauge", daemon=True)
        self._thread.start()

    def add(self, ticket: int, submission: Submission) -> None:
        with self._lock:
            if self._ending is not None:
                raise self._ending
            self._open[ticket] = submission
        self._pool.add(submission._jobs)

    def cancel(self, submission: Submission) -> None:
        for kernel in {job.kernel for job in submission._jobs}:
            self._pool.cancel(kernel)

    def stop(self) -> None:
        self._pool.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _deliver(self) -> None:
        ending: BaseException = OpgaugeError("the judge is closed")
        try:
            for judged, environment in self._pool.outcomes():
                job = judged.job
                submission = self._open[job.kernel.ticket]
                if submission._add(job, result_of(judged, environment)):
                    del self._open[job.kernel.ticket]
                elif submission._fail_fast and judged.outcome.failed:
                    for kernel in {each.kernel for each in submission._jobs}:
                        self._pool.drop(kernel, _NOT_TRIED)
        except BaseException as error:
            ending = error
        with self._lock:
            self._ending = ending
            for submission in self._open.values():
                submission._abandon(ending)
