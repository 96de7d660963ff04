"""This module reads pages copied from the data set's viewer: rows of operator, model and arguments amid other text."""

import re
from collections.abc import Iterator

from opgauge.cases.merging.rows import Row
from opgauge.records.errors import CaseFileError

_OPERATOR = re.compile(r"(aten|ai\.onnx|com\.microsoft)\.[\w.]+", re.IGNORECASE)
_CELL_BORDER = re.compile(r"[|\t]")


def read_page(text: str) -> Iterator[Row]:
    """A row is three lines, or one line with bars or tabs between its cells."""
    pending: list[str] = []
    started = ""
    for number, line in enumerate(text.split("\n"), 1):
        place = f"line {number}"
        cells = [cell for raw in _CELL_BORDER.split(line) if (cell := raw.strip().strip("`"))]
        if not cells:
            continue
        if pending and any(map(_OPERATOR.fullmatch, cells)):
            raise _no_arguments(pending[0], started)
        if not pending and not any(_OPERATOR.fullmatch(cell) or _is_arguments(cell) for cell in cells):
            continue
        started = started if pending else place
        pending += cells
        if len(pending) >= 3 or any(map(_is_arguments, cells)):
            yield _row(pending, place)
            pending = []
    if pending:
        raise _no_arguments(pending[0], started)


def _is_arguments(cell: str) -> bool:
    return cell.startswith("((") or "T([" in cell


def _row(cells: list[str], place: str) -> Row:
    """Each cell is known by what it holds, so the columns may come in any order."""
    ops = [cell for cell in cells if _OPERATOR.fullmatch(cell)]
    args = [cell for cell in cells if _is_arguments(cell)]
    models = [cell for cell in cells if not _OPERATOR.fullmatch(cell) and not _is_arguments(cell)]
    if not ops:
        raise CaseFileError("these arguments have no operator, such as aten.cat.default, before them", place=place)
    if not args:
        raise _no_arguments(ops[0], place)
    if max(len(ops), len(args), len(models)) > 1:
        cause = f"a row has an operator, a model and arguments, but this one has {len(cells)} cells"
        raise CaseFileError(cause, place=place)
    return Row(place, ops[0], args[0], models[0] if models else None)


def _no_arguments(op: str, place: str) -> CaseFileError:
    return CaseFileError(f"the row of {op[:80]} has no arguments of the form ((...), {{...}})", place=place)
