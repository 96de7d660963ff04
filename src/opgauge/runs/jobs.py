"""From cases and kernels to jobs, and from a job's outcome to its result."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from opgauge.cases.edges.bases import choose_bases, outlines, search_bases
from opgauge.cases.edges.derive import EDGES, VARIED_PARAMETERS, edge_names
from opgauge.kernels.webgpu.alternatives import alternatives
from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import SEARCH, Environment, Job, Search, Settings
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome, Result
from opgauge.workers.device_workers import JobOutcome

USUAL_SEARCH = 256
MAX_SEARCH = 1_000_000
# A search is cut into jobs, so that workers can share it: compiling a kernel's variants is most of its time.
CALLS_IN_A_BATCH = 16
MOST_BATCHES = 16
MOST_BASES = 8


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
    # Generated calls for each kernel and operator. None is the usual number, where edge cases are on.
    search: int | None = None
    # For a package: whether to judge every eligible variant, and every setting of a case's tunables.
    all_variants: bool = False
    sweep: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.edge, str) and self.edge.startswith("("):
            try:
                parse_arguments(self.edge)
            except ValueError as error:
                raise OpgaugeError(f"--edge: {error}") from None
        elif isinstance(self.edge, str) and self.edge not in (*EDGES, SEARCH):
            raise OpgaugeError(f"no edge case is named {self.edge!r}; there are {', '.join([*EDGES, SEARCH])}")
        if self.search is not None and not (type(self.search) is int and 0 <= self.search <= MAX_SEARCH):
            raise OpgaugeError(f"the search takes from 0 to {MAX_SEARCH:,} calls, not {self.search!r}")
        if self.search and self.edge not in (True, SEARCH):
            raise OpgaugeError("the search is off along with the edge cases, so it cannot be given a number of calls")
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
    for case, edge, search in _subjects([case for case in cases if case.op in assigned], scope):
        space, own = case.tunable_space if scope.sweep and edge is None else (), assigned[case.op]
        others = [each for kernel in own for each in alternatives(kernel, space, all_variants=scope.all_variants)]
        for kernel in [*own, *others]:
            # Each generated call would cost torch.compile seconds, so it is searched only on request.
            if search and kernel.is_peer and kernel.name == "compile" and not (scope.search or scope.edge == SEARCH):
                continue
            by_kernel.setdefault(kernel, []).append(
                Job(case=case, kernel=kernel, settings=settings, edge=edge, search=search)
            )
    return [job for jobs in by_kernel.values() for job in jobs]


def result_of(judged: JobOutcome, environment: Environment, reproduce: Callable[[Job], str] = lambda _: "") -> Result:
    job = judged.job

    def command(outcome: Outcome, args: str) -> str:
        """What a search found is reproduced by that call alone."""
        return reproduce(msgspec.structs.replace(job, edge=args, search=None) if outcome.condition else job)

    findings = tuple(
        msgspec.structs.replace(each, reproduce=command(each.outcome, each.args)) for each in judged.outcome.findings
    )
    return Result(
        **msgspec.structs.asdict(msgspec.structs.replace(judged.outcome, findings=findings)),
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
        reproduce=command(judged.outcome, judged.args),
    )


def _subjects(cases: Sequence[Case], scope: Scope) -> list[tuple[Case, str | None, Search | None]]:
    """Recorded cases, then edge cases, then the search's batches."""
    by_operator: dict[str, list[Case]] = {}
    for case in cases if scope.edge else ():
        by_operator.setdefault(case.op, []).append(case)
    calls = (USUAL_SEARCH if scope.search is None else scope.search) if scope.edge in (True, SEARCH) else 0
    batches = [batch for own in by_operator.values() for batch in _batches(own, calls)]
    if scope.edge == SEARCH:
        if not batches:
            raise OpgaugeError("nothing to judge: the search needs calls to spend, and a case that is not empty")
        return list(batches)
    if isinstance(scope.edge, str) and scope.edge.startswith("("):
        return [(own[0], str(parse_arguments(scope.edge)), None) for own in by_operator.values()]
    bases = choose_bases(cases) if scope.edge else []
    if isinstance(scope.edge, str):
        if not bases:
            raise OpgaugeError("nothing to judge: edge cases need a case whose tensors are drawn and not empty")
        return [(base, scope.edge, None) for base in bases]
    names = edge_names(dtypes=scope.other_dtypes, huge=scope.huge)
    recorded = [(case, None, None) for case in cases if scope.recorded]
    varied = [(base, VARIED_PARAMETERS, None) for base in bases if base.definition is not None]
    return [*recorded, *((base, name, None) for base in bases for name in names), *varied, *batches]


def _batches(cases: Sequence[Case], calls: int) -> Iterator[tuple[Case, str, Search]]:
    """For one operator. Batches with one base are neighbours, since a worker keeps what it learns of a base."""
    count = min(-(-calls // CALLS_IN_A_BATCH), MOST_BATCHES)
    if count and (bases := search_bases(cases, min(count, MOST_BASES))):
        forms = outlines(cases)
        for batch in range(count):
            search = Search(batch=batch, batches=count, calls=len(range(batch, calls, count)), outlines=forms)
            yield bases[batch * len(bases) // count], f"{SEARCH}-{batch + 1}", search
