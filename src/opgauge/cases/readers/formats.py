"""This module chooses the reader for a case file: by its suffix, or by its content where the suffix does not tell."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.columns import field_of
from opgauge.cases.readers.json_tables import has_json, is_json_table, read_json_table
from opgauge.cases.readers.pages import read_page
from opgauge.cases.readers.parquet import read_parquet
from opgauge.cases.readers.profiles.files import is_profile, read_profile
from opgauge.cases.readers.tables import Header, find_header, read_table
from opgauge.cases.readers.traces import is_trace, read_trace
from opgauge.cases.readers.tritonbench import is_tritonbench, read_tritonbench
from opgauge.cases.readers.unusable import refuse_unusable
from opgauge.cases.readers.webgpu.case_file import has_cases_key, read_webgpu_cases
from opgauge.records.errors import CaseFileError

# Notes and results come in these formats too, so a folder stands only for such files as hold a case table.
TABLE_SUFFIXES = (".csv", ".tsv", ".md", ".jsonl")
CASE_SUFFIXES = (".txt", ".json", ".parquet", *TABLE_SUFFIXES)
# The whole public corpus is 2.6 MB as text.
MAX_FILE_BYTES = 256 * 2**20


def read_rows(path: Path) -> Iterable[Row]:
    """A file that has nothing of its suffix's format, such as a page pasted into `a.md`, is read like a `.txt`."""
    if is_profile(path):
        return read_profile(path)
    refuse_unusable(path)
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise CaseFileError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return read_parquet(path)
    text = _read_text(path)
    if is_tritonbench(text) and not is_json_table(text):
        return read_tritonbench(text, path)
    match suffix:
        case ".csv" | ".tsv" | ".md" if header := find_header(text):
            return read_table(text, header)
        case ".jsonl" if has_json(text):
            return read_json_table(text)
        case ".json" if has_json(text):
            # Two schemas share this suffix: our tables, and bench.json with test.json.
            return read_json_table(text) if is_json_table(text) else read_webgpu_cases(text, path)
    return _read_by_content(text, path)


def has_case_suffix(path: Path) -> bool:
    """Whether a folder stands for a file of this name. Of zipped files, it stands only for profiles."""
    is_zipped_json = path.name.lower().endswith(".json.gz")
    return path.suffix.lower() in CASE_SUFFIXES or (is_zipped_json and is_profile(path))


def may_hold_cases(path: Path) -> bool:
    """Whether a file that was found in a folder is worth reading, or else is someone's notes or results."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # Without its NULs a UTF-16 table is recognised too, and then gets its message.
        start = file.read(2**20).replace("\0", "")
    return is_json_table(start) if suffix == ".jsonl" else find_header(start) is not None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        # Text in any encoding but UTF-16 and UTF-32, which start with a mark, has no NUL.
        if b"\0" in error.object and not error.object.startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
            raise CaseFileError(f"a binary file is no case file (*{', *'.join(CASE_SUFFIXES)})") from None
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CaseFileError("not UTF-8 text: save it as UTF-8", place=f"line {line}") from None


def _read_by_content(text: str, path: Path) -> Iterable[Row]:
    if (header := find_header(text)) and not _may_head_a_page(header):
        return read_table(text, header)
    if is_trace(text):
        return read_trace(text, path)
    if is_json_table(text):
        return read_json_table(text)
    if has_cases_key(text):
        return read_webgpu_cases(text, path)
    if path.suffix.lower() == ".csv" and not re.search(r"[|\t]", text):
        raise CaseFileError("no header with the columns `op` (or `operator`) and `args`")
    return read_page(text)


def _may_head_a_page(header: Header) -> bool:
    """A viewer page has a header too, but no counts, and its rows stand amid other text."""
    return header.separator in "|\t" and "count" not in map(field_of, header.columns)
