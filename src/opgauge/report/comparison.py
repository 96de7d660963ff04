"""This module finds what changed between two runs by more than the noise of timing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from opgauge import stats
from opgauge.records.result import Result, Timing
from opgauge.records.timers import count_the_same

# These are percentages. Times vary more between processes than within one, since memory and clocks differ.
USUAL_THRESHOLD = 5.0
CPU_THRESHOLD = 25.0

# A part of the environment: its name, and its value before and after.
Difference = tuple[str, str, str]
Slowdowns = dict[Literal["time", "speedup"], stats.Estimate]


class Change(Struct, frozen=True, kw_only=True):
    """A change is a regression or a gain in one job.

    `ratio` is how many times longer the kernel takes now. `by` says whether the change shows in the job's status,
    its time or its speedup. If the kernel is gone, `kernel_after` is empty and `status_after` is "no kernel".
    """

    change: Literal["regression", "gain"]
    case_id: str
    op: str
    args: str
    edge: str | None
    kernel_before: str
    kernel_after: str
    status_before: str
    status_after: str
    kernel_s_before: float | None
    kernel_s_after: float | None
    ratio: float | None
    by: Literal["status", "time", "speedup"]
    reproduce: str


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the changes from one run to another, and the jobs that could not be compared."""

    changes: list[Change]
    # The number of jobs that are in both runs.
    shared: int
    # The number of changes that are there because a kernel is gone.
    without_kernel: int
    only_before: list[Result]
    only_after: list[Result]
    # Jobs that passed in both runs, but whose times cannot be compared.
    untimed: int
    differences: list[Difference]


def compare(
    before: Sequence[Result],
    after: Sequence[Result],
    threshold: float | None,
    kernels_after: Mapping[str, set[str]] | None = None,
) -> Comparison:
    """`kernels_after` has the id of each case that the second run asked for, with the kernels for its operator."""
    pairs = list(_pairs(before, after))
    paired = {id(result) for pair in pairs for result in pair}
    gone = list(_without_kernel(before, after, kernels_after or {}))
    changes, untimed = [_loss(result) for result in gone], 0
    differences: dict[Difference, None] = {}
    for old, new in pairs:
        differing = _differences(old, new)
        differences |= dict.fromkeys(differing)
        slowdowns = _slowdowns(old, new, {name for name, _, _ in differing})
        untimed += old.edge is None and old.status == new.status == "passed" and not slowdowns
        if change := _change(old, new, slowdowns, threshold):
            changes.append(change)
    return Comparison(
        changes=sorted(changes, key=_most_severe_first),
        shared=len(pairs),
        without_kernel=len(gone),
        only_before=[result for result in before if id(result) not in paired],
        only_after=[result for result in after if id(result) not in paired],
        untimed=untimed,
        differences=list(differences),
    )


def _pairs(before: Sequence[Result], after: Sequence[Result]) -> Iterator[tuple[Result, Result]]:
    """Pairs a case's results by kernel name. If each run has one kernel for it, they pair whatever their names."""
    jobs: dict[tuple[str, str | None], tuple[dict[str, Result], dict[str, Result]]] = defaultdict(lambda: ({}, {}))
    for side, results in enumerate((before, after)):
        for result in results:
            jobs[result.case_id, result.edge][side][result.kernel] = result
    for old, new in jobs.values():
        if len(old) == len(new) == 1:
            yield next(iter(old.values())), next(iter(new.values()))
        else:
            yield from ((result, new[name]) for name, result in old.items() if name in new)


def _without_kernel(
    before: Sequence[Result], after: Sequence[Result], kernels_after: Mapping[str, set[str]]
) -> Iterator[Result]:
    """The passes of recorded cases whose kernel is gone, with no new kernel for the operator in its place."""
    kernels_before: dict[str, set[str]] = defaultdict(set)
    for result in before:
        kernels_before[result.op].add(result.kernel)
    # A run on another kind of device leaves out the kernels that it cannot run, though they are still there.
    devices = {result.device for result in after}
    for result in before:
        now = kernels_after.get(result.case_id)
        was_pass = result.edge is None and result.status == "passed" and result.device in devices
        if was_pass and now is not None and now <= kernels_before[result.op] - {result.kernel}:
            yield result


def _loss(old: Result) -> Change:
    return Change(
        change="regression",
        case_id=old.case_id,
        op=old.op,
        args=old.args,
        edge=None,
        kernel_before=old.kernel,
        kernel_after="",
        status_before=old.status,
        status_after="no kernel",
        kernel_s_before=old.timing.kernel_s if old.timing else None,
        kernel_s_after=None,
        ratio=None,
        by="status",
        reproduce=old.reproduce,
    )


def _change(old: Result, new: Result, slowdowns: Slowdowns, threshold: float | None) -> Change | None:
    by: Literal["status", "time", "speedup"]
    if old.status == new.status == "passed":
        margin = 1 + (_usual_threshold(old, new) if threshold is None else threshold) / 100
        is_worse = all(each.low > margin for each in slowdowns.values())
        if not slowdowns or not (is_worse or all(each.high < 1 / margin for each in slowdowns.values())):
            return None
        by = next(iter(slowdowns))
        ratio = slowdowns[by].value
    else:
        # A skip is never the kernel's doing, so only a failure in its place is news.
        if _standing(old) == _standing(new) or ("skipped" in (old.status, new.status) and not new.failed):
            return None
        is_worse, by, ratio = _standing(new) < _standing(old), "status", None
    return Change(
        change="regression" if is_worse else "gain",
        case_id=new.case_id,
        op=new.op,
        args=new.args,
        edge=new.edge,
        kernel_before=old.kernel,
        kernel_after=new.kernel,
        status_before=old.status,
        status_after=new.status,
        kernel_s_before=old.timing.kernel_s if old.timing else None,
        kernel_s_after=new.timing.kernel_s if new.timing else None,
        ratio=ratio,
        by=by,
        reproduce=new.reproduce,
    )


def _standing(result: Result) -> int:
    return 1 if result.status == "passed" else -1 if result.failed else 0


def _usual_threshold(old: Result, new: Result) -> float:
    return CPU_THRESHOLD if "cpu" in (old.device, new.device) else USUAL_THRESHOLD


def _slowdowns(old: Result, new: Result, differing: set[str]) -> Slowdowns:
    """The slowdown by each measure that is comparable between the two. A change is real only if all show it."""
    if old.timing is None or new.timing is None:
        return {}
    # What one timer adds to both sides pulls its speedups towards 1, so not even those can be held beside another's.
    if "timer" in differing and old.device == new.device and not count_the_same(old.timer, new.timer):
        return {}
    slowdowns: Slowdowns = {}
    if not differing & {"device", "hardware", "timer"}:
        slowdowns["time"] = _quotient(*(stats.median(each.samples["kernel"]) for each in (new.timing, old.timing)))
    # With other versions the baseline may have changed too, so the speedup counts only if the time cannot.
    if old.timing.speedup and new.timing.speedup and not (differing and slowdowns):
        slowdowns["speedup"] = _quotient(_speedup(old.timing), _speedup(new.timing))
    return slowdowns


def _speedup(timing: Timing) -> stats.Estimate:
    return stats.speedup(timing.samples["baseline"], timing.samples["kernel"])


def _quotient(top: stats.Estimate, bottom: stats.Estimate) -> stats.Estimate:
    return stats.Estimate(top.value / bottom.value, top.low / bottom.high, top.high / bottom.low)


def _differences(old: Result, new: Result) -> list[Difference]:
    """A detail that only one of them records is not known to differ."""
    was, now = ({"device": each.device, "hardware": each.hardware, **each.environment} for each in (old, new))
    return [(name, value, now[name]) for name, value in was.items() if now.get(name, value) != value]


def _most_severe_first(change: Change) -> tuple[bool, bool, float]:
    size = max(change.ratio, 1 / change.ratio) if change.ratio else 0.0
    return change.change == "gain", change.by != "status", -size
