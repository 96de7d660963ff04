"""A source is what a user names to get cases: a file, a folder, a bundled suite or a repository on the Hub."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote_to_bytes

from opgauge.cases import hub
from opgauge.cases.merging.rows import CaseCollector
from opgauge.cases.packages import is_kernel_part
from opgauge.cases.readers.formats import CASE_SUFFIXES, has_case_suffix, may_hold_cases, read_rows
from opgauge.cases.readers.onnx_suite import read_onnx_suite
from opgauge.records.case import Case
from opgauge.records.errors import CaseFileError, OpgaugeError
from opgauge.records.text import valid_text

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]

SUITES = {name: Path(__file__).parent / "suites" / name for name in ("starter", "modern", "opinfo")}
# This suite has no file. The installed onnx package makes it.
ONNX_SUITE = "onnx"
# This one holds definitions, which `definitions.sources` reads.
FUSED_SUITE = "fused"
FUSED_FOLDER = Path(__file__).parent / "suites" / FUSED_SUITE
SUITE_NAMES = (*SUITES, ONNX_SUITE, FUSED_SUITE)
_FILE_URI = "file://"


def read_sources(
    sources: Sequence[Source], *, synthetic: bool = False, mixed: Sequence[Source] = (), others: Collection[Path] = ()
) -> list[Case]:
    """The distinct cases of these sources. A file that several of them name is read once.

    `mixed` are folders of definitions, which may hold case files too, but also a project's other files. Those that
    are known to be `others` are passed over in silence.
    """
    collector = CaseCollector()
    if ONNX_SUITE in sources:
        for row in read_onnx_suite():
            collector.add(row, ONNX_SUITE)
    found = [each for source in sources if source != ONNX_SUITE for each in files_of(source)]
    found += [(file, source_of(file)) for each in mixed for file in _readable_files_under(Path(each), others)]
    files = {path.resolve(): (path, source) for path, source in found}
    for path, source in files.values():
        try:
            _collect(path, source, collector, synthetic)
        except CaseFileError as error:
            error.file = str(path)
            raise
        except OSError as error:
            raise CaseFileError(error.strerror or str(error), file=str(path)) from None
    return collector.cases()


def files_of(source: Source) -> Iterator[tuple[Path, str]]:
    """Each file that a source stands for, with the source that names it in a command run from any folder."""
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        yield from ((file, source) for file in hub.hub_files(source))
        return
    if isinstance(source, str) and source.startswith(f"{_FILE_URI}/"):
        source = os.fsdecode(unquote_to_bytes(os.fsencode(source.removeprefix(_FILE_URI))))
    suite = source if isinstance(source, str) and source in SUITES else None
    if suite == "modern" and Path(suite).exists():
        # Users' commands that name a folder of their own `modern` must keep their meaning.
        suite = None
    path = SUITES[suite] if suite else Path(source)
    try:
        found = sorted(_case_files_under(path)) if path.is_dir() else [path] if path.exists() else None
    except OSError as error:
        raise OpgaugeError(f"{path}: {error.strerror}") from None
    if found is None:
        raise OpgaugeError(f"{path}: no such file or folder, and no bundled suite ({', '.join(SUITE_NAMES)})")
    if not found:
        raise OpgaugeError(f"{path}: the folder has no case file (*{', *'.join(CASE_SUFFIXES)})")
    for file in found:
        yield file, suite or source_of(file)


def source_of(file: Path) -> str:
    """The file's absolute path. A path that is not UTF-8 could not be stored, so it is given as a `file://` URI."""
    path = str(file.absolute())
    return path if valid_text(path) == path else file.absolute().as_uri()


def _readable_files_under(folder: Path, others: Collection[Path]) -> Iterator[Path]:
    left_out = []
    for file in sorted(each for each in _case_files_under(folder, is_quiet=True) if each not in others):
        try:
            _collect(file, "", CaseCollector(), synthetic=True)
        except (CaseFileError, OSError):
            left_out.append(file)
        else:
            yield file
    if left_out:
        more = f" and {len(left_out) - 1:,} more files" if len(left_out) > 1 else ""
        log.warning("%s%s: left out, since no cases could be read there; name one to see why", left_out[0], more)


def _case_files_under(folder: Path, *, is_quiet: bool = False) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_notes = path.stem.upper().startswith(("README", "LICENSE", "NOTICE"))
        if not (hidden or is_notes) and has_case_suffix(path) and path.is_file() and not is_kernel_part(path):
            if may_hold_cases(path):
                yield path
            elif not is_quiet:
                log.warning("%s: left out, since it has no columns for an operator and arguments", path)


def _collect(path: Path, source: str, collector: CaseCollector, synthetic: bool) -> None:
    rows = left_out = 0
    for row in read_rows(path):
        rows += 1
        if row.synthetic and not synthetic:
            left_out += 1
        else:
            collector.add(row, source)
    if not rows:
        raise CaseFileError(
            "no cases: expected a trace, a viewer page, bench.json, or a table with the columns op and args"
        )
    if left_out:
        log.warning("%s: left out %d synthetic rows; --synthetic includes them", path, left_out)
