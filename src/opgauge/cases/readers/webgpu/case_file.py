"""This module reads a whole bench.json or test.json, as a clean file or as its page copied from a browser."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.located_json import LocatedObject, decode_located
from opgauge.cases.readers.webgpu.case import CaseFile, convert_case
from opgauge.cases.readers.webgpu.ports import Ports, manifest_beside
from opgauge.records.errors import CaseFileError

log = logging.getLogger(__name__)

MOST_LISTED = 5
_FILE_FIELDS = {"op", "cases", "fixtureArrays", "tunableSpace"}
_OBJECT_START = re.compile(r'\{\s*"')
_CASES_KEY = re.compile(r'"cases"\s*:', re.IGNORECASE)


def has_cases_key(text: str) -> bool:
    return _CASES_KEY.search(text) is not None


def read_webgpu_cases(text: str, path: Path) -> Iterator[Row]:
    """A case that cannot be read is left out with a notice, unless it is no case at all or none is left."""
    document, manifest = _document(text), manifest_beside(path)
    op = _operator(document, path, f"{manifest.domain}.{manifest.name}")
    file = CaseFile(Ports(op, manifest), document.get("fixtureArrays", {}), document.get("tunableSpace"))
    unsupported, seeded, faults = set(document) - _FILE_FIELDS, 0, []
    for entry in document["cases"]:
        place = f"line {entry.line if isinstance(entry, LocatedObject) else document.line}"
        named = f"case {entry['name']!r}: " if isinstance(entry, dict) and entry.get("name") else ""
        if not isinstance(entry, dict) or not entry.keys() & {"inputs", "outputs"}:
            raise CaseFileError(f"{named}expected an object with `inputs`", place=place)
        try:
            case = convert_case(file, entry)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            faults.append((place, f"{named}{error}"))
            continue
        yield Row(place, op, case.args, metadata=case.metadata)
        unsupported |= case.unsupported
        seeded += case.has_formula
    if faults and len(faults) == len(document["cases"]):
        raise CaseFileError(faults[0][1], place=faults[0][0])
    for place, cause in faults[:MOST_LISTED]:
        log.warning("%s, %s: left out %s", path, place, cause if cause.startswith("case ") else f"a case: {cause}")
    if faults[MOST_LISTED:]:
        log.warning("%s: left out %d more cases that cannot be read", path, len(faults) - MOST_LISTED)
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


def _operator(document: LocatedObject, path: Path, in_manifest: str) -> str:
    if "op" in document:
        return str(document["op"]).strip()
    for name in (path.stem, in_manifest, *(folder.name for folder in path.absolute().parents)):
        if named := re.match(r"(ai\.onnx(\.ml)?|com\.microsoft)\.[A-Z][A-Za-z0-9]*", name):
            return named[0]
    cause = "no `op`, and neither the file nor its folder is named for an operator, such as ai.onnx.Scan"
    raise CaseFileError(cause, place=f"line {document.line}")
