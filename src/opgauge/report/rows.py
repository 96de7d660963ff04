"""Cases and results as rows: a table, JSON Lines or CSV."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import msgspec

from opgauge.model.case import Case
from opgauge.model.result import Result
from opgauge.report.text import duration, ratio, table_lines

FORMATS = ("table", "jsonl", "csv")

_CASE_FIELDS = ("id", "op", "args", "models", "count", "nbytes", "name", "preset", "primary")
_TIMING_FIELDS = ("kernel_s", "baseline_s", "floor_s", "speedup", "verdict", "gb_per_s", "over_floor")
_RESULT_FIELDS = (
    *("case_id", "op", "args", "kernel", "edge", "status", "check", "message"),
    *_TIMING_FIELDS,
    *("worst", "warnings", "reproduce", "seed", "device", "hardware"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_cases(cases: Sequence[Case], format: str, out: TextIO) -> None:
    if format == "table":
        rows = [(case.id, case.op, str(case.count), _some(case.models), case.args) for case in cases]
        _write_table([("id", "op", "count", "models", "args"), *rows], {2}, out)
    else:
        _write_records(
            _CASE_FIELDS,
            ({name: getattr(case, name) for name in _CASE_FIELDS} for case in cases),
            format,
            out,
        )


def write_results(results: Sequence[Result], format: str, out: TextIO) -> None:
    records = map(_result_record, results)
    if format == "table":
        header = (
            "case",
            "op",
            "kernel",
            "edge",
            "status",
            "time",
            "speedup",
            "verdict",
            "GB/s",
            "over floor",
            "message",
        )
        _write_table([header, *map(_result_cells, records)], {5, 6, 8, 9}, out)
    else:
        _write_records(_RESULT_FIELDS, records, format, out)


def _result_record(result: Result) -> dict[str, Any]:
    record = {
        name: getattr(result.timing, name, None) if name in _TIMING_FIELDS else getattr(result, name)
        for name in _RESULT_FIELDS
    }
    record["worst"] = msgspec.to_builtins(result.worst)
    if result.failed:
        record["message"] = f"{result.message}\nReproduce: {result.reproduce}"
    elif result.warnings:
        record["message"] = "; ".join(f"warning: {warning}" for warning in result.warnings.values())
    return record


def _result_cells(record: dict[str, Any]) -> tuple[str, ...]:
    return (
        record["case_id"],
        record["op"],
        record["kernel"],
        record["edge"] or "",
        record["status"] + (f" ({record['check']})" if record["check"] else ""),
        duration(record["kernel_s"]),
        ratio(record["speedup"]),
        record["verdict"] or "",
        "" if record["gb_per_s"] is None else f"{record['gb_per_s']:,.1f}",
        ratio(record["over_floor"]),
        record["message"],
    )


def _some(models: list[str]) -> str:
    return f"{models[0]} +{len(models) - 1}" if len(models) > 1 else "".join(models)


def _write_table(rows: list[tuple[str, ...]], right: set[int], out: TextIO) -> None:
    out.writelines(f"{line}\n" for line in table_lines(rows, right=right))


def _write_records(fields: Sequence[str], records: Iterable[dict[str, Any]], format: str, out: TextIO) -> None:
    if format == "jsonl":
        out.writelines(f"{msgspec.json.encode(record).decode()}\n" for record in records)
    else:
        writer = csv.writer(out)
        writer.writerow(fields)
        writer.writerows([_csv_cell(value) for value in record.values()] for record in records)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    # A spreadsheet would run it.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
