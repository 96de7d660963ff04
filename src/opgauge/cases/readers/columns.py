"""This module turns one record of a table, in any format, into rows.

Columns are recognised by name, in any order and letter case. A record gives a row for each model that it names.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from opgauge.cases.merging.rows import CaseMetadata, Row
from opgauge.records.errors import CaseFileError

_FIELDS = {
    name: field
    for field, names in {
        "op": "op operator opname operatorname",
        "args": "args arguments",
        "model": "model usedinmodel modelname",
        "models": "models",
        "count": "count cnt",
        "calls": "calls",
        "synthetic": "synthetic issynthetic",
        "name": "name",
        "preset": "preset",
        "primary": "primary",
    }.items()
    for name in names.split()
}
_FLAGS = {**dict.fromkeys(["true", "yes", "y", "1"], True), **dict.fromkeys(["false", "no", "n", "0"], False)}
_WHOLE = re.compile(r"([0-9]{1,19})([.,]0{1,2})?")
_EXPONENT = re.compile(r"[0-9]([.,][0-9]{1,18})?[eE]\+?[0-9]{1,2}")
_GROUPED = re.compile(r"[0-9]{1,3}([,.' \u00a0\u202f])[0-9]{3}(\1[0-9]{3}){0,4}")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@lru_cache(maxsize=256)
def field_of(column: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]", "", column).lower())


def is_header(columns: Iterable[str]) -> bool:
    return {"op", "args"} <= set(map(field_of, columns))


def fields_of(columns: Iterable[str], place: str) -> list[str | None]:
    """The field that each column holds, or None for a column that says nothing about a case."""
    names = list(columns)
    fields = list(map(field_of, names))
    for field in filter(None, fields):
        if fields.count(field) > 1:
            duplicates = " and ".join(repr(name) for name, each in zip(names, fields, strict=True) if each == field)
            raise CaseFileError(f"the columns {duplicates} mean the same; keep one", place=place)
    return fields


def rows_of(fields: Iterable[str | None], values: Iterable[Any], place: str) -> Iterator[Row]:
    cells = [
        (field, value.strip() if isinstance(value, str) else value)
        for field, value in zip(fields, values, strict=False)
    ]
    filled = [(field, value) for field, value in cells if value is not None and value != ""]
    if not filled:
        return
    try:
        yield from _rows({field: value for field, value in filled if field}, place)
    except ValueError as error:
        raise CaseFileError(str(error), place=place) from None


def _rows(given: Mapping[str, Any], place: str) -> Iterator[Row]:
    for field, what in (("op", "operator"), ("args", "arguments")):
        if not isinstance(given.get(field), str):
            raise ValueError(f"the row has no {what}: `{field}` is empty, or is not text")
    name, preset = (_text(given[field]) if field in given else None for field in ("name", "preset"))
    primary, synthetic = _flag(given, "primary"), _flag(given, "synthetic")
    metadata = CaseMetadata(name, preset, primary) if name or preset or primary else None

    # Text that was copied from a web page has no-break spaces.
    args = given["args"].replace("\u00a0", " ")

    def row(model: Any, count: Any) -> Row:
        model, count = None if model is None else _text(model), None if count is None else _count(count)
        return Row(place, given["op"], args, model, count, synthetic, metadata)

    calls, count = _structured(given.get("calls", {})), given.get("count")
    if not isinstance(calls, dict):
        calls, count = {}, calls if count is None else count
    models = _structured(given.get("models", []))
    models = re.split(r"\s*[,;]\s*", models) if isinstance(models, str) else models
    if not isinstance(models, list):
        raise ValueError("`models` must be a list of names")
    models = [*models, *([given["model"]] if "model" in given else [])]
    if len(models) == 1 and not calls:
        yield row(models[0], count)
        return
    yield row(None, count)
    yield from (row(model, each) for model, each in calls.items())
    yield from (row(model, None) for model in models)


def _structured(value: Any) -> Any:
    """A list or an object stands in a cell as JSON."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{value[:80]!r} is not valid JSON") from None


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"expected a name, found {str(value)[:80]}")
    text = str(value)
    # That quote kept a spreadsheet from running it.
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_STARTS) else text


def _count(value: Any) -> int:
    text = str(value)
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _EXPONENT.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number) < 10**18:
        return int(number)
    if re.fullmatch(r"[0-9]{1,3}[.,]000", text):
        raise ValueError(f"the count {text} could be {text[:-4]} or {text[:-4]}000; write it without a separator")
    if _GROUPED.fullmatch(text) and isinstance(value, str):
        return int(re.sub(r"\D", "", text))
    raise ValueError(f"a count cannot be {text[:80]}")


def _flag(given: Mapping[str, Any], field: str) -> bool:
    text = str(given.get(field, False))
    if text.lower() not in _FLAGS:
        raise ValueError(f"`{field}` must be true or false, not {text[:80]!r}")
    return _FLAGS[text.lower()]
