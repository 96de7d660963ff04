"""This module finds the calls of a profile that do the work, so that each is counted once.

A profile lists `linear`, the `addmm` that it calls, and the `copy_` that `addmm` calls. The work is `addmm`: the
outermost call that has a kernel of its own. That is also what `opgauge trace` records, and what a kernel can replace.
"""

import logging
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.profiles.binding import Binder, Bound, Gap
from opgauge.cases.readers.profiles.calls import Call, Profile
from opgauge.cases.readers.profiles.schemas import BOOKKEEPING, overloads_of
from opgauge.records.errors import CaseFileError

log = logging.getLogger(__name__)

HOW_TO_RECORD = "record it with torch.profiler.profile(record_shapes=True), and keep the CPU among its activities"
_CUSTOM = re.compile(r"(?!aten::|prim::|profiler::)\w+::\w+|triton_\w+")
_MOST_NAMED = 6


def rows_of(profile: Profile, path: Path, model: str) -> Iterator[Row]:
    """The rows of the calls that do the work. A notice says what the profile lacks."""
    binder = Binder(profile.calls, uses_a_gpu=profile.uses_a_gpu)
    bound = [binder.bind(call) for call in profile.calls]
    gaps: dict[Gap, Counter[str]] = defaultdict(Counter)
    others: Counter[str] = Counter()
    rows = []
    for index, count in _outermost(profile, bound).items():
        call, fit = profile.calls[index], bound[index]
        if not call.name.startswith("aten::"):
            others[call.name] += count
        elif call.name not in BOOKKEEPING:
            name = call.name.removeprefix("aten::")
            for gap in fit.gaps if fit else [Gap.SHAPES if call.values is None else Gap.ARGUMENT]:
                gaps[gap][name] += count
            if fit and fit.arguments:
                rows.append(Row(f"a call of {call.name}", fit.schema.op, str(fit.arguments), model, count))
    if not rows and (Gap.SHAPES in gaps or not gaps):
        lack = "shapes" if gaps else "calls of ATen's operators"
        raise CaseFileError(f"the profile has no {lack}: {HOW_TO_RECORD}")
    _report(gaps, others, path)
    if not rows:
        raise CaseFileError("no call in the profile has all of its arguments")
    return iter(rows)


def _outermost(profile: Profile, bound: list[Bound | None]) -> Counter[int]:
    """How often each call is made with no working call around it. Custom operators count too, but hide nothing."""
    device = "cuda" if profile.uses_a_gpu else "cpu"
    works = [_has_a_kernel(call, fit, device) for call, fit in zip(profile.calls, bound, strict=True)]
    is_custom = [_CUSTOM.fullmatch(call.name) is not None for call in profile.calls]
    passes_on = _passing_on(profile, bound)
    counts: Counter[int] = Counter()
    hides = bytearray(len(profile.events))
    for event, (call, parent) in enumerate(zip(profile.events, profile.parents, strict=True)):
        if parent >= 0 and hides[parent]:
            hides[event] = True
        elif is_custom[call] or (works[call] and not passes_on[event]):
            counts[call] += 1
            hides[event] = works[call]
    return counts


def _has_a_kernel(call: Call, fit: Bound | None, device: str) -> bool:
    if not call.name.startswith("aten::"):
        return False
    schemas = [fit.schema] if fit else overloads_of(call.name)
    return any(device not in each.composite_on for each in schemas)


def _passing_on(profile: Profile, bound: list[Bound | None]) -> bytearray:
    """Marks the events that call their own overload again, as autocast does after its casts and DTensor on shards."""
    # A copy between devices calls itself through a buffer, and is still one copy.
    ops = [fit.schema.op if fit and fit.schema.op != "aten.copy_.default" else None for fit in bound]
    is_aten = [call.name.startswith("aten::") for call in profile.calls]
    events, marks = profile.events, bytearray(len(profile.events))
    # For each event, the nearest of ATen's that is it or is around it.
    nearest = array("q")
    for event, (call, parent) in enumerate(zip(events, profile.parents, strict=True)):
        caller = nearest[parent] if parent >= 0 else -1
        nearest.append(event if is_aten[call] else caller)
        if caller >= 0 and ops[call] and ops[call] == ops[events[caller]]:
            marks[caller] = True
    return marks


def _report(gaps: dict[Gap, Counter[str]], others: Counter[str], path: Path) -> None:
    lines = [f"It lacks {gap.value}: {_listed(gaps[gap])}." for gap in Gap if gap in gaps]
    if others:
        lines.append(f"Only the ATen calls inside custom and compiled kernels are read: {_listed(others)}.")
    if lines:
        remedy = "`opgauge trace SCRIPT` records a script's calls with all of their arguments."
        log.warning("%s: the profile is not a whole record.\n  %s", path, "\n  ".join([*lines, remedy]))


def _listed(counts: Counter[str]) -> str:
    named = ", ".join(f"{name[:60]} ({count:,})" for name, count in counts.most_common(_MOST_NAMED))
    return named + (f" and {len(counts) - _MOST_NAMED:,} more" if len(counts) > _MOST_NAMED else "")
