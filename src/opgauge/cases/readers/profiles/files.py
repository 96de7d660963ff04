"""This module recognises a profile by its content, zipped or not, and chooses its reader."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.profiles.stream import EventStream
from opgauge.records.errors import CaseFileError

_GZIP_MAGIC = b"\x1f\x8b"
# A trace of many ranks lists their process groups before its events.
_HEAD_CHARACTERS = 4 * 2**20
# Each pattern ends at the bracket that opens the list of events.
_CHROME = re.compile(r'\s*\{.*?"traceEvents"\s*:\s*\[', re.DOTALL)
_BARE_CHROME = re.compile(r'\s*\[(?=\s*\{(?=.{0,4000}?"ph"\s*:\s*"\w")(?=.{0,4000}?"pid"\s*:))', re.DOTALL)
_EXECUTION = re.compile(r'(?=\s*\{.*?"(?:ctrl_deps|op_schema)").*?"nodes"\s*:\s*\[', re.DOTALL)
_SUFFIXES = re.compile(r"(\.pt\.trace)?(\.json)?(\.gz)?$", re.IGNORECASE)


def is_profile(path: Path) -> bool:
    # A pipe can be read only once, so it is left to the readers of text.
    if not path.is_file():
        return False
    with _opened(path) as file:
        return _opening(file) is not None


def read_profile(path: Path) -> Iterator[Row]:
    """Reads a file that `is_profile` accepts. The model is the file's name."""
    # These load NumPy, which listing other files does without.
    from opgauge.cases.readers.profiles import chrome, execution, work

    with _opened(path) as file:
        opening = _opening(file)
        assert opening
        file.seek(0)
        file.read(opening.end())
        events = EventStream(file)
        try:
            profile = (execution.read_nodes if opening.re is _EXECUTION else chrome.read_events)(events)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            cause = f"an event is not as PyTorch's profiler writes it ({type(error).__name__}: {str(error)[:80]})"
            raise CaseFileError(cause, place=f"in events 1 to {events.count:,}") from None
    return work.rows_of(profile, path, _SUFFIXES.sub("", path.name, count=1) or path.name)


def _opening(file: TextIO) -> re.Match[str] | None:
    head = file.read(2**12)
    if not head.lstrip().startswith(("{", "[")):
        return None
    head += file.read(_HEAD_CHARACTERS)
    return _CHROME.match(head) or _BARE_CHROME.match(head) or _EXECUTION.match(head)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """The content says if it is zipped, since a browser may unzip a download and keep its name."""
    with path.open("rb") as raw:
        unzipped = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            # The profiler copies names as they are, so some traces have bytes that are not UTF-8.
            yield io.TextIOWrapper(unzipped, encoding="utf-8-sig", errors="replace", newline="")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise CaseFileError(f"the gzip file is cut short or damaged ({error})", file=str(path)) from None
