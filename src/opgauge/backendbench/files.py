"""This module writes BackendBench's four output files."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from opgauge.backendbench.scores import OperatorResults, counted_speedup
from opgauge.records.files import replacing
from opgauge.report.listings import write_rows

Record = dict[str, Any]


def write_files(
    folder: Path, operators: Sequence[OperatorResults], *, is_timed: bool, command: str, scores: Sequence[str]
) -> None:
    records = [record for operator in operators for record in _records(operator, is_timed)]
    failed = [record for record in records if not record.get("is_correct", record.get("successfully_ran"))]
    rows, table = [_summary(operator, is_timed) for operator in operators], io.StringIO()
    write_rows(list(rows[0]), [list(row.values()) for row in rows], "csv", table)
    contents = {
        "full_results.json": json.dumps(records, indent=2),
        "failed_tests.json": json.dumps(failed, indent=2),
        "operator_summary.csv": table.getvalue(),
        "OVERALL_SUMMARY.md": _markdown(operators, command, scores),
    }
    for name, content in contents.items():
        with replacing(folder / name) as draft:
            draft.write_text(content, encoding="utf-8", errors="backslashreplace", newline="")


def _records(operator: OperatorResults, is_timed: bool) -> Iterator[Record]:
    for result in sorted(operator.results, key=lambda result: result.args):
        passed, timing = result.status == "passed", result.timing
        job = {"op_name": operator.name, "args": result.args}
        message = f"edge case {result.edge}: {result.message}" if result.edge and not passed else result.message
        absolute, relative = result.largest_errors or (None, None)
        yield job | {
            "is_correct": passed,
            "error_msg": message,
            "error_type": "" if passed else result.check or result.status,
            "traceback": "" if passed else f"{message}\nReproduce: {result.reproduce}",
            "max_abs_error": absolute,
            "max_rel_error": relative,
            "test_type": "correctness",
        }
        if is_timed:
            yield job | {
                "speedup": counted_speedup(result),
                "benchmark_time_ms": timing and timing.kernel_s * 1e3,
                "reference_time_ms": timing and timing.baseline_s and timing.baseline_s * 1e3,
                "error_msg": message,
                "successfully_ran": passed,
                "test_type": "performance",
            }


def _summary(operator: OperatorResults, is_timed: bool) -> Record:
    tests, passes = len(operator.results), operator.passes
    errors = [result.largest_errors for result in operator.results if result.largest_errors]
    # Unlike the scores, BackendBench's table leaves the failures out, and has 0 where nothing is left.
    speedups = list(filter(None, map(counted_speedup, operator.results)))
    return {
        "operator": operator.name,
        "total_tests": tests * (1 + is_timed),
        "correctness_tests": tests,
        "performance_tests": tests * is_timed,
        "passed_correctness_tests": passes,
        "passed_performance_tests": passes * is_timed,
        "failed_correctness_tests": tests - passes,
        "failed_performance_tests": (tests - passes) * is_timed,
        "correctness_rate": passes / tests if tests else 0.0,
        "avg_speedup": fmean(speedups) if speedups else 0.0,
        "geomean_speedup": geometric_mean(speedups) if speedups else 0.0,
        "max_absolute_error": max((absolute for absolute, _ in errors), default=None),
        "max_relative_error": max((relative for _, relative in errors), default=None),
    }


def _markdown(operators: Sequence[OperatorResults], command: str, scores: Sequence[str]) -> str:
    table = [
        f"| `{each.name}` | {each.passes / max(len(each.results), 1):.1%} | {geometric_mean(each.speedups):.2f}x |"
        for each in sorted(operators, key=lambda each: -geometric_mean(each.speedups))
    ]
    # Markdown shows indented text as code, whatever it holds.
    shown = "\n".join(f"    {line}" for line in command.splitlines())
    parts = [
        "# BackendBench summary, by opgauge",
        "## Command",
        shown,
        "## Scores",
        "\n".join(f"- {each}" for each in scores),
    ]
    head = ["| Operator | Cases passed | Speedup |", "|---|--:|--:|"]
    return "\n\n".join([*parts, "## Operators", "\n".join([*head, *table])]) + "\n"
