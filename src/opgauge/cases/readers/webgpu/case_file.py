"""This module reads a whole bench.json or test.json, as a clean file or as its page copied from a browser."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.located_json import LocatedObject, decode_located
from opgauge.cases.readers.webgpu.case import convert_case
from opgauge.records.errors import CaseFileError

log = logging.getLogger(__name__)

_OBJECT_START = re.compile(r'\{\s*"')
_CASES_KEY = re.compile(r'"cases"\s*:', re.IGNORECASE)


def has_cases_key(text: str) -> bool:
    return _CASES_KEY.search(text) is not None


def read_webgpu_cases(text: str, path: Path) -> Iterator[Row]:
    document = _document(text)
    op = _operator(document, path)
    unsupported, seeded = set(document) - {"op", "cases", "fixtureArrays"}, 0
    for entry in document["cases"]:
        place = f"line {entry.line if isinstance(entry, LocatedObject) else document.line}"
        try:
            case = convert_case(op, entry, document.get("fixtureArrays", {}))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            name = entry.get("name") if isinstance(entry, dict) else None
            raise CaseFileError(f"case {name!r}: {error}" if name else str(error), place=place) from None
        yield Row(place, op, str(case.arguments), metadata=case.metadata)
        unsupported |= case.unsupported
        seeded += case.has_formula
    if unsupported:
        log.warning("%s: ignored as unsupported: %s", path, ", ".join(sorted(unsupported)))
    if seeded:
        log.warning("%s: fillFloat32's formula is not public, so %d cases get our own seeded values", path, seeded)


def _document(text: str) -> LocatedObject:
    start = found.start() if (found := _OBJECT_START.search(text)) else 0
    document, end = decode_located(text, start, text.count("\n", 0, start) + 1)
    if more := _CASES_KEY.search(text, end):
        line = text.count("\n", 0, more.start()) + 1
        raise CaseFileError("a second list of cases: keep one in each file", place=f"line {line}")
    if not isinstance(document, LocatedObject) or not isinstance(document.get("cases"), list):
        raise CaseFileError("expected an object with a list named `cases`", place="line 1")
    return document


def _operator(document: LocatedObject, path: Path) -> str:
    if "op" in document:
        return str(document["op"]).strip()
    for name in (path.stem, *(folder.name for folder in path.absolute().parents)):
        if named := re.match(r"(ai\.onnx(\.ml)?|com\.microsoft)\.[A-Z][A-Za-z0-9]*", name):
            return named[0]
    cause = "no `op`, and neither the file nor its folder is named for an operator, such as ai.onnx.Scan"
    raise CaseFileError(cause, place=f"line {document.line}")
