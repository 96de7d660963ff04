"""This module maps each of BackendBench's suites to our sources and settings."""

from pathlib import Path

from opgauge.cases import read_sources
from opgauge.cases.hub import CORPUS, PREFIX
from opgauge.cases.readers.parquet import flagged_ids
from opgauge.cases.sources import files_of
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.runs.jobs import Scope

_SOURCES = {
    "smoke": [str(Path(__file__).parent / "smoke.txt")],
    "opinfo": ["opinfo"],
    "torchbench": [f"{PREFIX}datasets/{CORPUS}"],
    "facto": ["opinfo", "starter"],
}
SUITES = tuple(_SOURCES)
FACTO_NOTICE = "--suite facto runs opgauge's derived edge cases, and not FACTO's generated inputs"
_OVERHEAD_COLUMN = "is_overhead_dominated_op"


def suite_cases(suite: str, data_path: str | None, only_overhead: bool) -> list[Case]:
    if suite != "torchbench" and (data_path or only_overhead):
        raise OpgaugeError("a data path and --check-overhead-dominated-ops are for --suite torchbench")
    sources = [data_path] if data_path else _SOURCES[suite]
    cases = [case for case in read_sources(sources) if case.op.startswith("aten.")]
    if not only_overhead:
        return cases
    tables = [path for path, _ in files_of(sources[0]) if path.suffix.lower() == ".parquet"]
    if not (ids := {each for path in tables for each in flagged_ids(path, _OVERHEAD_COLUMN)}):
        raise OpgaugeError(f"{sources[0]}: no Parquet file there marks a case as {_OVERHEAD_COLUMN}")
    return [case for case in cases if case.id in ids]


def suite_scope(suite: str) -> Scope:
    """What is asked of each kernel. As in BackendBench, only two of the suites are timed."""
    is_facto = suite == "facto"
    return Scope(
        timing=suite in ("smoke", "torchbench"),
        recorded=not is_facto,
        edge=is_facto,
        other_dtypes=is_facto,
        errors=True,
        # These scores count a declined call as incorrect, and a kernel may decline generated ones.
        search=0,
    )
