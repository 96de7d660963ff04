"""A target is an operator or a source that is named to `new` or `generate`. This module finds its cases."""

import difflib
import os
from collections.abc import Collection, Iterable, Sequence

from opgauge.cases.hub import PREFIX
from opgauge.cases.readers.formats import CASE_SUFFIXES
from opgauge.cases.sources import ONNX_SUITE, SUITE_NAMES
from opgauge.definitions.sources import read_sources
from opgauge.records.arguments import ONNX_DOMAINS, STANDARD
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError

# Where an operator's cases are looked for, in turn: those of real models first.
_USUAL_SOURCES = (("starter", "modern"), ("opinfo",))


def cases_by_operator(targets: Sequence[str], *, only_onnx: bool = False) -> dict[str, list[Case]]:
    """Each named operator's cases, which may be none. If no operator is named, it gives all that the sources have."""
    sources = [target for target in targets if _is_source(target)]
    missing = [
        target.strip().removeprefix("torch.ops.").replace("::", ".") for target in targets if target not in sources
    ]

    def read(named: Sequence[str]) -> dict[str, list[Case]]:
        return by_operator(each for each in read_sources(named) if not only_onnx or each.op.startswith(ONNX_DOMAINS))

    if not missing:
        return read(sources)
    found: dict[str, list[Case]] = {}
    for each in [sources] if sources else [*_USUAL_SOURCES, (ONNX_SUITE,)]:
        if missing and (each != (ONNX_SUITE,) or any(_spelt_out(n, only_onnx).startswith(STANDARD) for n in missing)):
            known = read(each)
            meant = {name: _operators_named(name, known, any_case=bool(sources) or only_onnx) for name in missing}
            found |= {op: cases for op, cases in known.items() if any(op in ops for ops in meant.values())}
            missing = [name for name in missing if not meant[name]]
    for name in (_spelt_out(each, only_onnx) for each in missing):
        if sources:
            near = difflib.get_close_matches(name, known, 3, cutoff=0.8)
            hint = f"; there are cases of {', '.join(near)}" if near else ""
            raise OpgaugeError(f"{', '.join(sources)}: no case of {name}{hint}")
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


def _spelt_out(name: str, is_onnx: bool) -> str:
    """The likely operator for a name. ONNX's names start with a capital, and ATen's do not."""
    if name.startswith(("aten.", *ONNX_DOMAINS)):
        return name
    return f"{STANDARD}{name}" if is_onnx or name[:1].isupper() else f"aten.{name}"


def _operators_named(name: str, known: Collection[str], *, any_case: bool) -> list[str]:
    """A name may leave out its namespace, and one without an overload stands for all of them.

    With `any_case`, a name that stands for nothing else may be an ONNX operator's in other letters, such as `matmul`.
    """
    # A definition is in no namespace.
    spellings = [name, name.removeprefix("aten."), *(prefix + name for prefix in ("aten.", *ONNX_DOMAINS))]
    exact = [op for op in known if any(op == each or op.startswith(f"{each}.") for each in spellings)]
    lowered = {each.lower() for each in spellings}
    return exact or [op for op in known if any_case and op.startswith(ONNX_DOMAINS) and op.lower() in lowered]
