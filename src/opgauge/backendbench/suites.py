"""This module maps each of BackendBench's suites to our sources and settings."""

from collections.abc import Sequence
from pathlib import Path

from opgauge.cases import Filters, read_sources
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
# The data set's columns that mark a subset of its cases.
OVERHEAD_COLUMN, OFFICIAL_COLUMN = "is_overhead_dominated_op", "included_in_benchmark"


def suite_cases(suite: str, data_path: str | None, columns: Sequence[str], ops: str) -> list[Case]:
    """The suite's cases that every one of `columns` marks, and that `--ops` chooses."""
    if suite != "torchbench" and (data_path or columns):
        raise OpgaugeError(
            "a data path, --check-overhead-dominated-ops and --official-cases are for --suite torchbench"
        )
    sources = [data_path] if data_path else _SOURCES[suite]
    cases = [case for case in read_sources(sources) if case.op.startswith("aten.")]
    for column in columns:
        tables = [path for path, _ in files_of(sources[0]) if path.suffix.lower() == ".parquet"]
        if not (ids := {each for path in tables for each in flagged_ids(path, column)}):
            raise OpgaugeError(f"{sources[0]}: no Parquet file there marks a case as {column}")
        cases = [case for case in cases if case.id in ids]
    chosen = _chosen_ops({case.op for case in cases}, ops, is_exact=suite in ("opinfo", "facto"))
    return [case for case in cases if case.op in chosen]


def _chosen_ops(known: set[str], ops: str, *, is_exact: bool) -> set[str]:
    """With `is_exact`, a whole name such as `exp.default` chooses only that operator. Other words are substrings."""
    by_name = {op.removeprefix("aten.").lower(): op for op in known} if is_exact else {}
    chosen: set[str] = set()
    for word in [word.strip().lower() for word in ops.split(",") if word.strip()] or [""]:
        chosen |= {by_name[word]} if word in by_name else set(filter(Filters(ops=word).admits_op, known))
    return chosen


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
