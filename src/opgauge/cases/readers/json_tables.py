"""Case tables as JSON: a list of objects, alone or under `cases`, or one object a line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.columns import fields_of, rows_of
from opgauge.cases.readers.located_json import LocatedObject, decode_located
from opgauge.records.errors import CaseFileError

_START = re.compile(r"^[^\S\n]*[\[{]", re.MULTILINE)
# bench.json and test.json have no such key.
_ARGUMENTS_KEY = re.compile(r'"\s*arg(ument)?s\s*"\s*:\s*"', re.IGNORECASE)


def is_json_table(text: str) -> bool:
    return _START.search(text) is not None and _ARGUMENTS_KEY.search(text) is not None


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
        value, end = _decode(text, start.end() - 1, line)
        yield from _rows(value, line)
        position, line = end, line + text.count("\n", start.start(), end)


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        # Only a value of several lines needs the slower decoder, which notes where each object starts.
        return decode_located(text[start:end], 0)[0] if text.find("\n", start, end) >= 0 else value, end
    except json.JSONDecodeError as error:
        raise CaseFileError(f"not valid JSON: {error.msg}", place=f"line {error.lineno}") from None
    except (RecursionError, ValueError):
        raise CaseFileError("the JSON is nested too deeply, or holds an endless number", place=f"line {line}") from None


def _rows(value: Any, line: int) -> Iterator[Row]:
    if isinstance(value, dict):
        value = next((each for key, each in value.items() if key.lower() == "cases"), value)
    for record in value if isinstance(value, list) else [value]:
        place = f"line {line + (record.line - 1 if isinstance(record, LocatedObject) else 0)}"
        if isinstance(record, dict):
            yield from rows_of(fields_of(record, place), record.values(), place)
        elif record is not None:
            raise CaseFileError(f"a case must be an object, not {str(record)[:80]}", place=place)
