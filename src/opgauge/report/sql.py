"""This module runs SQL over cases and results. They reach DuckDB as data, and are never part of a query's text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import duckdb
import pyarrow

from opgauge.cases.shapes import tensors_of
from opgauge.records.arguments import MAX_INTEGER
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.result import Result
from opgauge.records.text import valid_text
from opgauge.report.listings import RESULT_FIELDS, result_record

_TEXT, _WHOLE, _REAL, _FLAG = pyarrow.string(), pyarrow.int64(), pyarrow.float64(), pyarrow.bool_()
_CASES = pyarrow.schema(
    {
        **dict.fromkeys(["id", "op", "args"], _TEXT),
        "shapes": pyarrow.list_(pyarrow.list_(_WHOLE)),
        "dtypes": pyarrow.list_(_TEXT),
        **dict.fromkeys(["bytes", "nbytes", "count"], _WHOLE),
        "models": pyarrow.list_(_TEXT),
        "calls": pyarrow.map_(_TEXT, _WHOLE),
        **dict.fromkeys(["name", "preset"], _TEXT),
    }
)
_RESULT_TYPES = {
    **dict.fromkeys(["speedup", "speedup_low", "speedup_high", "over_floor", "tolerance", "stock_share"], _REAL),
    **dict.fromkeys(
        ["seed", "nbytes", "flops", "generated", "rank", "kernel_peak_bytes", "baseline_peak_bytes"], _WHOLE
    ),
    **dict.fromkeys(["warnings", "environment"], pyarrow.map_(_TEXT, _TEXT)),
    "launches_nothing": _FLAG,
}
_RESULTS = pyarrow.schema(
    {name: _RESULT_TYPES.get(name, _REAL if name.endswith("_s") else _TEXT) for name in (*RESULT_FIELDS, "run")}
)


def query(
    text: str, cases: Sequence[Case], runs: Mapping[str, Sequence[Result]]
) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Runs a query, and returns its answer's columns and rows."""
    if valid_text(text) != text:
        raise OpgaugeError("the query is not UTF-8 text")
    # A query must not make it download anything.
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.execute("SET python_enable_replacements = false")
        database.register("cases", pyarrow.Table.from_pylist(list(map(_case_row, cases)), _CASES))
        database.register("results", pyarrow.Table.from_pylist(list(_result_rows(runs)), _RESULTS))
        # The thread that runs a query may not see Ctrl-C until the query ends, so this one only waits.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(_answer, database, text).result()
            finally:
                database.interrupt()


def _answer(database: duckdb.DuckDBPyConnection, text: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    try:
        answer = database.execute(text)
        if answer is None or not answer.description:
            raise OpgaugeError("the query is empty")
        return [column[0] for column in answer.description], answer.fetchall()
    except duckdb.Error as error:
        raise OpgaugeError(f"the query failed: {error}") from None


def _case_row(case: Case) -> dict[str, Any]:
    tensors, nbytes = tensors_of(case.args), min(case.nbytes, MAX_INTEGER)
    return {
        **{name: getattr(case, name) for name in ("id", "op", "args", "models", "name", "preset")},
        "shapes": [shape for shape, _ in tensors],
        "dtypes": [dtype for _, dtype in tensors],
        "bytes": nbytes,
        "nbytes": nbytes,
        "count": min(case.count, MAX_INTEGER),
        "calls": [(model, min(count, MAX_INTEGER)) for model, count in case.calls],
    }


def _result_rows(runs: Mapping[str, Sequence[Result]]) -> Iterator[dict[str, Any]]:
    for run, results in runs.items():
        for result in results:
            record = result_record(result)
            yield record | {"run": valid_text(run), "worst": record["worst"] and json.dumps(record["worst"])}
