"""From cases and kernels to jobs, and from a job's outcome to its result."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from opgauge.cases.edges.derive import EDGES, choose_bases, edge_names
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.records.result import Result
from opgauge.workers.device_workers import JobOutcome


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What is asked of each kernel."""

    seed: int = 0
    timing: bool = True
    errors: bool = False
    tolerance: float = 1.0
    own_kernels: bool = False
    # False leaves only the edge cases.
    recorded: bool = True
    # True for the usual edge cases, False for none, or the name of the only one to judge.
    edge: bool | str = True
    other_dtypes: bool = False
    huge: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.edge, str) and self.edge not in EDGES:
            raise OpgaugeError(f"no edge case is named {self.edge!r}; there are {', '.join(EDGES)}")
        if self.edge is False and (self.other_dtypes or self.huge):
            raise OpgaugeError("other dtypes and huge cases are edge cases, which are turned off")
        if not -(2**63) <= self.seed < 2**63:
            raise OpgaugeError("the seed must fit in 64 bits")
        if not (isinstance(self.tolerance, int | float) and 0 < self.tolerance <= sys.float_info.max):
            raise OpgaugeError(f"the tolerance must be a finite number above 0, not {self.tolerance!r}")


def listed_cases(cases: Iterable[Case]) -> list[Case]:
    listed = list(cases)
    if not all(isinstance(case, Case) for case in listed):
        raise TypeError("expected cases, as load_cases returns them")
    if not listed:
        raise OpgaugeError("nothing to judge: no case is left after the filters")
    return listed


def plan_jobs(cases: Sequence[Case], assigned: Mapping[str, Sequence[Kernel]], scope: Scope) -> list[Job]:
    """Kernel by kernel, which is the order of the results too."""
    settings = Settings(
        seed=scope.seed,
        timing=scope.timing,
        errors=scope.errors,
        tolerance=float(scope.tolerance),
        own_kernels=scope.own_kernels,
    )
    by_kernel: dict[Kernel, list[Job]] = {}
    for case, edge in _subjects([case for case in cases if case.op in assigned], scope):
        for kernel in assigned[case.op]:
            by_kernel.setdefault(kernel, []).append(Job(case=case, kernel=kernel, settings=settings, edge=edge))
    return [job for jobs in by_kernel.values() for job in jobs]


def result_of(judged: JobOutcome, environment: Environment, reproduce: str = "") -> Result:
    job = judged.job
    return Result(
        **msgspec.structs.asdict(judged.outcome),
        case_id=job.case.id,
        op=job.case.op,
        args=judged.args,
        edge=job.edge,
        kernel=job.kernel.name,
        seed=job.settings.seed,
        tolerance=job.settings.tolerance,
        device=environment.device,
        hardware=environment.hardware,
        environment=environment.described,
        reproduce=reproduce,
    )


def _subjects(cases: Sequence[Case], scope: Scope) -> list[tuple[Case, str | None]]:
    bases = choose_bases(cases) if scope.edge else []
    if isinstance(scope.edge, str):
        if not bases:
            raise OpgaugeError("nothing to judge: edge cases need a case whose tensors are drawn and not empty")
        return [(base, scope.edge) for base in bases]
    names = edge_names(dtypes=scope.other_dtypes, huge=scope.huge)
    return [*((case, None) for case in cases if scope.recorded), *((base, name) for base in bases for name in names)]
