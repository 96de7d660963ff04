"""This module lists cases, results, scores and changes, as a table, JSON Lines, CSV or Markdown."""

import csv
import math
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import msgspec

from opgauge.cases.writing import spreadsheet_cell
from opgauge.records.case import Case
from opgauge.records.result import Result
from opgauge.report import markdown
from opgauge.report.blocks import Table
from opgauge.report.comparison import Change
from opgauge.report.scores import Score
from opgauge.report.text import duration, filled_table, interval, percent, ratio, saving, size, table_lines

FORMATS = ("table", "jsonl", "csv", "markdown")
# The formats that are for people to read, each with the function that lays out its rows.
TABLE_STYLES = {"table": table_lines, "markdown": markdown.table_lines}

_CASE_FIELDS = ("id", "op", "args", "models", "count", "nbytes", "name", "preset", "primary", "calls")
_TIMING_FIELDS = ("kernel_s", "baseline_s", "floor_s", "speedup", "verdict", "gb_per_s", "over_floor")
_MORE_TIMING_FIELDS = (
    *("speedup_low", "speedup_high", "kernel_host_s", "baseline_host_s", "compile_s", "launches_nothing"),
    *("nbytes", "flops", "tflop_per_s", "memory_s", "compute_s", "bound"),
)
# A table has these columns only if some result has a value for them.
_WHERE_KNOWN = ("rank", "peak memory", "baseline's", "variant")
RESULT_FIELDS = (
    *("case_id", "op", "args", "kernel", "edge", "status", "check", "message"),
    *_TIMING_FIELDS,
    *("worst", "warnings", "reproduce", "seed", "device", "hardware"),
    *_MORE_TIMING_FIELDS,
    "environment",
    "tolerance",
    "stock_share",
    *("condition", "cause", "generated"),
    *("rank", "kernel_peak_bytes", "baseline_peak_bytes"),
    "variant",
)


def write_cases(cases: Sequence[Case], format: str, out: TextIO) -> None:
    if format in TABLE_STYLES:
        rows = [(case.id, case.op, str(case.count), _some(case.models), case.args) for case in cases]
        _write_table([("id", "op", "count", "models", "args"), *rows], {2}, format, out)
    else:
        _write_records(
            _CASE_FIELDS,
            ({name: getattr(case, name) for name in _CASE_FIELDS} | {"calls": dict(case.calls)} for case in cases),
            format,
            out,
        )


def write_results(results: Sequence[Result], format: str, out: TextIO, *, samples: bool = False) -> None:
    records = (result_record(result, samples) for result in results)
    if format in TABLE_STYLES:
        header = ("case", "op", "kernel", "edge", "status", "time", "host", "speedup", "interval", "verdict")
        rows = [(*header, "GB/s", "over floor", "bound", *_WHERE_KNOWN, "message"), *map(_result_cells, records)]
        kept = [at for at, name in enumerate(rows[0]) if name not in _WHERE_KNOWN or any(row[at] for row in rows[1:])]
        right = {5, 6, 7, 8, 10, 11, *(at for at in range(13, len(kept) - 1) if rows[0][kept[at]] != "variant")}
        _write_table([tuple(row[at] for at in kept) for row in rows], right, format, out)
    else:
        _write_records((*RESULT_FIELDS, *(["samples"] if samples else [])), records, format, out)


def write_rows(columns: Sequence[str], rows: Sequence[Sequence[Any]], format: str, out: TextIO) -> None:
    """Writes any table, such as a query's answer."""
    if format in TABLE_STYLES:
        right = {at for at in range(len(columns)) if any(isinstance(row[at], int | float) for row in rows)}
        _write_table([tuple(columns), *(tuple(map(_plain_cell, row)) for row in rows)], right, format, out)
        return
    # A record cannot have one name twice.
    names = [name if name not in columns[:at] else f"{name}_{at}" for at, name in enumerate(columns)]
    _write_records(names, (dict(zip(names, map(_finite, row), strict=True)) for row in rows), format, out)


def _plain_cell(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _finite(value: Any) -> Any:
    """Gives infinity and NaN as text, since JSON has neither."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_scores(scores: Sequence[Score], grouping: str, p: float, format: str, out: TextIO) -> None:
    if format in TABLE_STYLES:
        _write_filled(score_table(scores, grouping, p), format, out)
    else:
        _write_records(Score.__struct_fields__, map(msgspec.structs.asdict, scores), format, out)


def score_table(scores: Sequence[Score], grouping: str, p: float) -> Table:
    has_several_kernels = len({(score.hardware, score.name) for score in scores}) < len(scores)
    is_mixed = len({score.hardware for score in scores}) > 1
    names = ["hardware", grouping, "kernel"]
    header = [*names, "passed", "failed", "not judged", "coverage", "speedup", "interval", f"perf@{p:g}"]
    rows = [
        [
            score.hardware if is_mixed else "",
            score.name,
            (score.kernel or "") if has_several_kernels else "",
            *map(str, (score.passed, score.failed, score.not_judged)),
            percent(score.call_coverage if grouping == "model" else score.coverage),
            ratio(score.speedup),
            interval(score.speedup_low, score.speedup_high),
            percent(score.perf_at_p),
            saving(score.saved_share),
            duration(score.kernel_host_s),
            _rate(score.gb_per_s),
            ratio(score.over_floor),
            percent(score.peak_memory_share),
        ]
        for score in scores
    ]
    return Table([[*header, "time saved", "host", "GB/s", "over floor", "peak memory"], *rows], left=names)


def write_changes(changes: Sequence[Change], format: str, out: TextIO) -> None:
    if format not in TABLE_STYLES:
        _write_records(Change.__struct_fields__, map(msgspec.structs.asdict, changes), format, out)
        return
    header = ("change", "case", "op", "kernel", "edge", "before", "after", "ratio", "by")
    rows = [
        (
            *(each.change, each.case_id, each.op),
            " -> ".join(dict.fromkeys([each.kernel_before, each.kernel_after or each.kernel_before])),
            each.edge or "",
            *(
                (each.status_before, each.status_after)
                if each.by == "status"
                else (duration(each.kernel_s_before), duration(each.kernel_s_after))
            ),
            *(ratio(each.ratio), each.by),
        )
        for each in changes
    ]
    _write_filled(Table([header, *rows], left=(*header[:5], "by")), format, out)


def result_record(result: Result, samples: bool = False) -> dict[str, Any]:
    record = {
        name: getattr(result, name) if hasattr(result, name) else getattr(result.timing, name, None)
        for name in (*RESULT_FIELDS, *(["samples"] if samples else []))
    }
    record["worst"] = msgspec.to_builtins(result.worst)
    if result.failed:
        record["message"] = f"{result.message}\nReproduce: {result.reproduce}" if result.reproduce else result.message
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
        duration(record["kernel_host_s"]),
        ratio(record["speedup"]),
        interval(record["speedup_low"], record["speedup_high"]),
        record["verdict"] or ("launches nothing" if record["launches_nothing"] else ""),
        _rate(record["gb_per_s"]),
        ratio(record["over_floor"]),
        record["bound"] or "",
        str(record["rank"] or ""),
        size(record["kernel_peak_bytes"]),
        size(record["baseline_peak_bytes"]),
        record["variant"] or "",
        record["message"],
    )


def _rate(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def _some(models: list[str]) -> str:
    return f"{models[0]} +{len(models) - 1}" if len(models) > 1 else "".join(models)


def _write_table(rows: list[tuple[str, ...]], right: set[int], format: str, out: TextIO) -> None:
    out.writelines(f"{line}\n" for line in TABLE_STYLES[format](rows, right=right))


def _write_filled(table: Table, format: str, out: TextIO) -> None:
    out.writelines(f"{line}\n" for line in filled_table(table.rows, left=table.left, style=TABLE_STYLES[format]))


def _write_records(fields: Sequence[str], records: Iterable[dict[str, Any]], format: str, out: TextIO) -> None:
    if format == "jsonl":
        out.writelines(f"{msgspec.json.encode(record, enc_hook=str).decode()}\n" for record in records)
    else:
        writer = csv.writer(out)
        writer.writerow(map(spreadsheet_cell, fields))
        writer.writerows([spreadsheet_cell(value) for value in record.values()] for record in records)
