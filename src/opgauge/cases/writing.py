"""This module writes cases to a file, in the format that its suffix names."""

import csv
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opgauge.cases.readers.columns import FORMULA_STARTS
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.files import replacing

log = logging.getLogger(__name__)

_COLUMNS = ("op", "args", "count", "calls", "name", "preset", "primary")
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode

Records = list[dict[str, Any]]


def check_writable(path: Path) -> None:
    """Checks the suffix and the folder. Call it early, so that a long recording does not end in an error."""
    if path.suffix.lower() not in _WRITERS:
        raise OpgaugeError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")
    if not path.absolute().parent.is_dir():
        raise OpgaugeError(f"{path}: its folder does not exist")


def write_case_file(cases: Sequence[Case], path: Path) -> None:
    check_writable(path)
    if not cases:
        raise OpgaugeError(f"{path}: there are no cases to write")
    if defined := next((case for case in cases if case.definition is not None), None):
        raise OpgaugeError(f"{path}: a case file holds only data, so it cannot hold the definition of {defined.op}")
    if any(case.expected or case.metric_bytes or case.metric_flops or case.tunable_space for case in cases):
        log.warning("%s: expected outputs, metrics and tunables are not written", path)
    if path.suffix.lower() == ".txt" and len({model for case in cases for model in case.models}) > 1:
        log.warning("%s: a trace is one model, named as the file, so the models' calls are added up", path)
    columns = _COLUMNS if any(case.name or case.preset or case.primary for case in cases) else _COLUMNS[:4]
    records = [
        {column: dict(case.calls) if column == "calls" else getattr(case, column) for column in columns}
        for case in cases
    ]
    with replacing(path) as draft:
        _WRITERS[path.suffix.lower()](records, draft)


def spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return _encode(value) if value else ""
    # Without the quote, a spreadsheet would run it as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _trace(records: Records, path: Path) -> None:
    lines: dict[str, list[str]] = {}
    for record in records:
        lines.setdefault(record["op"], []).append(f"cnt: {record['count']}, {record['args']}\n")
    path.write_text("".join(f"Operator: {op}\n{''.join(calls)}" for op, calls in lines.items()), encoding="utf-8")


def _delimited(separator: str) -> Callable[[Records, Path], None]:
    def write(records: Records, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=separator)
            writer.writerow(records[0])
            writer.writerows(map(spreadsheet_cell, record.values()) for record in records)

    return write


def _markdown(records: Records, path: Path) -> None:
    def cell(value: Any) -> str:
        """Writes a cell as code, inside more backticks than it holds, so that no viewer reads it as markup."""
        text = "" if value is None else " ".join(str(spreadsheet_cell(value)).splitlines()).replace("|", "\\|")
        fence = "`" * (text.count("`") + 1)
        return text and f"{fence}{text}{fence}"

    rows = [list(records[0]), ["---"] * len(records[0]), *([*map(cell, record.values())] for record in records)]
    path.write_text("".join(f"| {' | '.join(row)} |\n" for row in rows), encoding="utf-8")


def _json(records: Records, path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n", encoding="utf-8")


def _json_lines(records: Records, path: Path) -> None:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")


def _parquet(records: Records, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = [record | {"calls": json.dumps(record["calls"])} for record in records]
    # pyarrow itself cannot open a path that is not UTF-8.
    with path.open("wb") as file:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


_WRITERS: dict[str, Callable[[Records, Path], None]] = {
    ".txt": _trace,
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".md": _markdown,
    ".json": _json,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
