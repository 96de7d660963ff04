"""This module reads case tables in JSON: a list of objects, alone or under `cases`, or one object a line."""

import re
from collections.abc import Iterator
from typing import Any

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.columns import fields_of, rows_of
from opgauge.cases.readers.located_json import LocatedObject, decode_located
from opgauge.records.errors import CaseFileError

_START = re.compile(r"^[^\S\n]*[\[{]", re.MULTILINE)
# This key tells a table from bench.json and test.json, which do not have it.
_ARGUMENTS_KEY = re.compile(r'"\s*arg(ument)?s\s*"\s*:\s*"', re.IGNORECASE)


def has_json(text: str) -> bool:
    """Whether a line opens a list or an object."""
    return _START.search(text) is not None


def is_json_table(text: str) -> bool:
    return has_json(text) and _ARGUMENTS_KEY.search(text) is not None


def read_json_table(text: str) -> Iterator[Row]:
    position, line = 0, 1
    while (start := _START.search(text, position)) or text[position:].strip():
        between = text[position : start.start() if start else None]
        is_title = position == 0 and "((" not in between
        if start is None and between.strip() == "```":
            return
        if start is None or (between.strip(", \t\n") and not is_title):
            blank = len(between) - len(between.lstrip())
            raise CaseFileError(
                "expected a JSON object or list", place=f"line {line + between.count(chr(10), 0, blank)}"
            )
        line += between.count("\n")
        value, end = decode_located(text, start.end() - 1, line)
        yield from _rows(value, line)
        position, line = end, line + text.count("\n", start.start(), end)


def _rows(value: Any, line: int) -> Iterator[Row]:
    if isinstance(value, dict):
        value = next((each for key, each in value.items() if key.lower() == "cases"), value)
    for record in value if isinstance(value, list) else [value]:
        place = f"line {record.line if isinstance(record, LocatedObject) else line}"
        if isinstance(record, dict):
            yield from rows_of(fields_of(record, place), record.values(), place)
        elif record is not None:
            raise CaseFileError(f"a case must be an object, not {str(record)[:80]}", place=place)
