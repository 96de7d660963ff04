"""Turns the judge's results on a step's cases into the choices that are worth timing in the step itself."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opgauge.deploy.evidence import DISPATCH_S
from opgauge.deploy.placement import Placement
from opgauge.records import policy
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD
from opgauge.records.kernel import Kernel
from opgauge.records.result import Result, Timing
from opgauge.store.tuning import Choice, Host

# Inductor makes these part of other kernels, where they cost next to nothing. So beating ATen on them says nothing.
FUSED_BY_INDUCTOR = frozenset({"sum", "cat", "threshold_backward", "constant_pad_nd", "slice_backward", "embedding"})


class Entrant(NamedTuple):
    """A kernel for one operator, with the value of `kernels` that it was found under."""

    op: str
    kernel: Kernel
    source: str


class Candidate(NamedTuple):
    """A choice, and how much of a step the judge's times say that it saves."""

    choice: Choice
    placement: Placement
    saving_s: float


class _Win(NamedTuple):
    case: Case
    entrant: Entrant
    saving_s: float
    # Whether it wins even where the device has to wait for the host.
    is_sure: bool


def is_fused_by_inductor(entrant: Entrant) -> bool:
    """Whether a library kernel is not worth the time of compiling the step with it. A user's own always is."""
    namespace, _, name = entrant.op.partition(".")
    return entrant.source == "library" and namespace == "aten" and name.partition(".")[0] in FUSED_BY_INDUCTOR


def find_candidates(
    entrants: Sequence[Entrant],
    cases: Sequence[Case],
    results: Sequence[Result],
    hosts: Mapping[tuple[str, str], Sequence[Host]],
    *,
    counts_host: bool,
) -> tuple[list[Candidate], list[tuple[Entrant, str]]]:
    """The candidates, with the largest saving first, and why each other entrant has none.

    Each case goes to the kernel that saves most on it. With `counts_host`, the cases that a kernel wins only on the
    device are a candidate of their own, since they may cost an eager step more than they save.
    """
    best: dict[str, _Win] = {}
    failures = {}
    for entrant in entrants:
        ops = entrant.op, entrant.op + BACKWARD
        own = [each for each in results if each.op in ops and each.kernel == entrant.kernel.name]
        if failed := policy.ENABLE.failures(own):
            failures[entrant] = f"it failed {len(failed)} of its {len(own)} jobs"
            continue
        for win in _wins(entrant, [each for each in cases if each.op in ops and each.count], own):
            if win.case.id not in best or win.saving_s > best[win.case.id].saving_s:
                best[win.case.id] = win
    groups: dict[tuple[Entrant, bool], list[_Win]] = defaultdict(list)
    for win in best.values():
        groups[win.entrant, win.is_sure or not counts_host].append(win)
    candidates = sorted((_candidate(wins, hosts) for wins in groups.values()), key=lambda each: -each.saving_s)
    winners = {entrant for entrant, _ in groups}
    return candidates, [(each, failures.get(each, "it won no case")) for each in entrants if each not in winners]


def _wins(entrant: Entrant, cases: Sequence[Case], results: Sequence[Result]) -> list[_Win]:
    """A definition's kernel must pass both passes of a call, and wins by the sum of their times."""
    timings = {each.case_id: each.timing for each in results if each.edge is None}
    passes: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda each: each.op):
        passes[case.args].append(case)
    wins = []
    for both in passes.values():
        timed = [timing for each in both if (timing := timings.get(each.id)) and timing.baseline_s is not None]
        saving_s = sum((each.baseline_s or 0) - each.kernel_s for each in timed)
        if len(timed) == len(both) and saving_s > 0 and any(each.verdict == "faster" for each in timed):
            wins.append(_Win(both[0], entrant, saving_s * both[0].count, sum(map(_saving_with_host, timed)) > 0))
    return wins


def _saving_with_host(timing: Timing) -> float:
    stock_s = max(timing.baseline_s or 0, timing.baseline_host_s or 0)
    return stock_s - max(timing.kernel_s, (timing.kernel_host_s or timing.kernel_s) + DISPATCH_S)


def _candidate(wins: Sequence[_Win], hosts: Mapping[tuple[str, str], Sequence[Host]]) -> Candidate:
    (op, kernel, source), cases = wins[0].entrant, sorted((each.case for each in wins), key=lambda each: each.args)
    choice = Choice(
        op=op,
        kernel=kernel.name,
        digest=kernel.digest,
        source=source,
        cases=tuple(each.args for each in cases),
        calls=sum(each.count for each in cases),
        definition=cases[0].definition.digest if cases[0].definition else None,
        hosts=tuple(dict.fromkeys(host for each in cases for host in hosts.get((op, each.args), ()))),
    )
    return Candidate(choice, Placement.of(choice, kernel, cases), sum(each.saving_s for each in wins))
