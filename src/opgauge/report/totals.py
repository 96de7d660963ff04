"""This module adds cases up by operator or by model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from opgauge.records.case import Case


def case_totals(cases: Iterable[Case], by: str) -> list[dict[str, Any]]:
    """One row for each operator or model. Those that handle the most bytes, counting every call, come first."""
    groups: dict[str, list[tuple[Case, int]]] = defaultdict(list)
    for case in cases:
        for name, count in case.calls if by == "model" else [(case.op, case.count)]:
            groups[name].append((case, count))
    rows: list[dict[str, Any]] = [
        {
            by: name,
            "cases": len(members),
            "calls": sum(count for _, count in members),
            **(
                {"operators": len({case.op for case, _ in members})}
                if by == "model"
                else {"models": len({model for case, _ in members for model in case.models})}
            ),
            "bytes": sum(count * case.nbytes for case, count in members),
            "largest": max(case.nbytes for case, _ in members),
        }
        for name, members in groups.items()
    ]
    return sorted(rows, key=lambda row: (-row["bytes"], row[by]))
