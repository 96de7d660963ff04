"""Finds the files behind each source, and the reader for each file."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opgauge.cases import hub
from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.readers.columns import field_of
from opgauge.cases.readers.json_tables import is_json_table, read_json_table
from opgauge.cases.readers.onnx_suite import read_onnx_suite
from opgauge.cases.readers.pages import read_page
from opgauge.cases.readers.parquet import read_parquet
from opgauge.cases.readers.tables import Header, find_header, read_table
from opgauge.cases.readers.traces import is_trace, read_trace
from opgauge.cases.readers.webgpu.case_file import is_kernel_json, read_kernel_json
from opgauge.records.case import Case
from opgauge.records.errors import CaseFileError, OpgaugeError

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]

SUITES = {name: Path(__file__).parent / "suites" / name for name in ("starter", "modern", "opinfo")}
# Has no file: the installed onnx package makes it.
ONNX_SUITE = "onnx"
# A folder often has notes and results of these kinds too, so there only those that hold a case table count.
TABLE_SUFFIXES = (".csv", ".tsv", ".md", ".jsonl")
CASE_SUFFIXES = (".txt", ".json", ".parquet", *TABLE_SUFFIXES)
# The whole public corpus is 2.6 MB as text.
MAX_FILE_BYTES = 256 * 2**20


def read_sources(sources: Sequence[Source], *, synthetic: bool = False) -> list[Case]:
    """The distinct cases of files, folders and bundled suites."""
    collector = CaseCollector()
    if ONNX_SUITE in sources:
        for row in read_onnx_suite():
            collector.add(row, ONNX_SUITE)
    found = [each for source in sources if source != ONNX_SUITE for each in files_of(source)]
    files = {path.resolve(): (path, origin) for path, origin in found}
    for path, origin in files.values():
        try:
            _collect(path, origin, collector, synthetic)
        except CaseFileError as error:
            error.file = str(path)
            raise
        except OSError as error:
            raise CaseFileError(error.strerror or str(error), file=str(path)) from None
    return collector.cases()


def files_of(source: Source) -> Iterator[tuple[Path, str]]:
    """Each file, with the source that names it in a command run from any folder."""
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        yield from ((file, source) for file in hub.hub_files(source))
        return
    suite = source if isinstance(source, str) and source in SUITES else None
    if suite == "modern" and Path(suite).exists():
        # A folder could have this name before the suite did.
        suite = None
    path = SUITES[suite] if suite else Path(source)
    try:
        found = sorted(_case_files_under(path)) if path.is_dir() else [path] if path.exists() else None
    except OSError as error:
        raise OpgaugeError(f"{path}: {error.strerror}") from None
    if found is None:
        raise OpgaugeError(f"{path}: no such file or folder, and no bundled suite ({', '.join([*SUITES, ONNX_SUITE])})")
    if not found:
        raise OpgaugeError(f"{path}: the folder has no case file (*{', *'.join(CASE_SUFFIXES)})")
    for file in found:
        yield file, suite or str(file.absolute())


def _case_files_under(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_notes = path.stem.upper().startswith(("README", "LICENSE", "NOTICE"))
        if path.suffix.lower() in CASE_SUFFIXES and path.is_file() and not hidden and not is_notes:
            if path.suffix.lower() not in TABLE_SUFFIXES or _may_be_a_case_table(path):
                yield path
            else:
                log.warning("%s: left out, since it has no columns for an operator and arguments", path)


def _may_be_a_case_table(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # Without its NULs a UTF-16 table is recognised too, and then gets its message.
        start = file.read(2**20).replace("\0", "")
    return is_json_table(start) if path.suffix.lower() == ".jsonl" else find_header(start) is not None


def _collect(path: Path, origin: str, collector: CaseCollector, synthetic: bool) -> None:
    rows = left_out = 0
    for row in _rows(path):
        rows += 1
        if row.synthetic and not synthetic:
            left_out += 1
        else:
            collector.add(row, origin)
    if not rows:
        raise CaseFileError(
            "no cases: expected a trace, a viewer page, bench.json, or a table with the columns op and args"
        )
    if left_out:
        log.warning("%s: left out %d synthetic rows; --synthetic includes them", path, left_out)


def _rows(path: Path) -> Iterable[Row]:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise CaseFileError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    if path.suffix.lower() == ".parquet":
        return read_parquet(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CaseFileError("not UTF-8 text: save it as UTF-8", place=f"line {line}") from None
    suffix = path.suffix.lower()
    header = None if suffix in (".json", ".jsonl") else find_header(text)
    if header and (suffix in TABLE_SUFFIXES or not _may_head_a_page(header)):
        return read_table(text, header)
    if is_trace(text):
        return read_trace(text, path)
    if suffix == ".jsonl" or is_json_table(text):
        return read_json_table(text)
    if suffix == ".csv" and not re.search(r"[|\t]", text):
        raise CaseFileError("no header with the columns `op` (or `operator`) and `args`")
    if is_kernel_json(text) or suffix == ".json":
        return read_kernel_json(text, path)
    return read_page(text)


def _may_head_a_page(header: Header) -> bool:
    """A viewer page has a header too, but no counts, and its rows stand amid other text."""
    return header.separator in "|\t" and "count" not in map(field_of, header.columns)
