"""A target is an operator or a source that is named to `new` or `generate`. This module finds its cases."""

import os
from collections.abc import Iterable, Sequence

from opgauge.cases.hub import PREFIX
from opgauge.cases.readers.formats import CASE_SUFFIXES
from opgauge.cases.sources import ONNX_SUITE, SUITE_NAMES
from opgauge.definitions.sources import read_sources
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError

# Where an operator's cases are looked for, in turn: those of real models first.
_USUAL_SOURCES = (("starter", "modern"), ("opinfo",))


def cases_by_operator(targets: Sequence[str]) -> dict[str, list[Case]]:
    """Each named operator's cases, which may be none. If no operator is named, it gives all that the sources have."""
    sources = [target for target in targets if _is_source(target)]
    names = [_spelt_out(target) for target in targets if target not in sources]
    if not names:
        return by_operator(read_sources(sources))
    found: dict[str, list[Case]] = {}
    for each in [sources] if sources else [*_USUAL_SOURCES, (ONNX_SUITE,)]:
        wanted = [name for name in names if not any(_stands_for(name, op) for op in found)]
        if wanted and (each != (ONNX_SUITE,) or any(name.startswith("ai.onnx.") for name in wanted)):
            found |= by_operator(case for case in read_sources(each) if any(_stands_for(n, case.op) for n in wanted))
    for name in names:
        if not any(_stands_for(name, op) for op in found):
            if sources:
                raise OpgaugeError(f"{', '.join(sources)}: no case of {name}")
            found[name if name.count(".") > 1 else f"{name}.default"] = []
    return found


def by_operator(cases: Iterable[Case]) -> dict[str, list[Case]]:
    """Groups cases by operator, with the most-used first, and of those the largest.

    One kernel has both passes of a definition, so they are one group.
    """
    groups: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: (case.op, -case.count, -case.nbytes, case.id)):
        groups.setdefault(case.definition.name if case.definition else case.op, []).append(case)
    return groups


def _is_source(target: str) -> bool:
    looks_like_one = target.startswith(PREFIX) or "/" in target or target.lower().endswith((*CASE_SUFFIXES, ".py"))
    return target in SUITE_NAMES or looks_like_one or os.path.exists(target)  # noqa: PTH110


def _spelt_out(name: str) -> str:
    name = name.strip().removeprefix("torch.ops.").replace("::", ".")
    return name if name.startswith(("aten.", "ai.onnx.")) else f"aten.{name}"


def _stands_for(name: str, op: str) -> bool:
    """A name without an overload stands for all of them."""
    # A definition is in no namespace.
    return any(op == each or op.startswith(f"{each}.") for each in (name, name.removeprefix("aten.")))
