"""Finds every file that a kernel can load.

Imports and includes are followed from file to file. Code that builds a path from `__file__`, or imports by name,
cannot be followed exactly, so it gets every file that it could mean. Taking a file too many only costs a needless
rerun after an edit. Leaving one out gives no stale pass either: the kernel runs from its snapshot, and fails there.
"""

import os
import re
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from opgauge.kernels.layout import HEADER_SUFFIXES, IMPLEMENTATION
from opgauge.kernels.mentions import Import, is_installed, mentions_of, package_depth
from opgauge.records.errors import OpgaugeError

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000
NATIVE_SUFFIXES = (*HEADER_SUFFIXES, ".c", ".cc", ".cpp", ".cu", ".cxx", ".hip", ".inc", ".inl")
# What Python code compiles or loads, often by a computed name.
_CODE_SUFFIXES = (*NATIVE_SUFFIXES, ".wgsl", ".jinja", ".ptx", ".cubin", ".fatbin", ".so")
# A folder with one of these holds output or an environment: a run, `generate`'s attempts, a build, a virtualenv.
_NOT_SOURCE = ("results.db", "attempts.lock", "build.ninja", "pyvenv.cfg")
_INCLUDE = re.compile(rb"""\#[ \t]*include[ \t]*\\?["<]([\w./+-]{1,255})\\?[">]""")
_ENDING = re.compile(r"[\w-]*\.\w+$")


class Reachable:
    """The files that the kernel in `entry` can load, each read once. `folders` may be empty, but must exist."""

    def __init__(self, entry: Path) -> None:
        self.files: dict[Path, bytes] = {}
        self.folders: set[Path] = set()
        self._entry, self._directory = entry, entry.parent.parent
        self._nbytes = 0
        self._unread: list[Path] = [entry]
        # What the Python files found so far say, all together, since one may hand a path to another.
        self._starts: set[Path] = set()
        self._strings: set[str] = set()
        self._absolute_imports: set[tuple[str, ...]] = set()
        self._imports_by_name = False
        if entry.suffix != ".py":
            near = [*entry.parent.iterdir(), *self._directory.iterdir()]
            self._take(each for each in near if each.suffix in HEADER_SUFFIXES or each == entry.with_suffix(".cpp"))
        while self._unread:
            while self._unread:
                self._read(self._unread.pop())
            self._take(self._imported_absolutely())
            self._take(self._named_by_strings())

    def _take(self, paths: Iterable[Path]) -> None:
        normal = {Path(os.path.normpath(path)) for path in paths}
        self._unread += [path for path in normal - self.files.keys() if os.path.isfile(path)]  # noqa: PTH113

    def _read(self, path: Path) -> None:
        if path in self.files:
            return
        self._nbytes += path.stat().st_size
        if self._nbytes > MAX_BYTES or len(self.files) >= MAX_FILES:
            raise OpgaugeError(
                f"{self._entry}: the files that it can load, {path} among them, are past the limit of "
                f"{MAX_FILES:,} files or {MAX_BYTES // 2**20} MiB; keep data elsewhere, and open it by its full path"
            )
        content = self.files[path] = path.read_bytes()
        if path.suffix == ".py":
            self._follow_python(path, content)
        if path.suffix in (".py", *NATIVE_SUFFIXES):
            folders = {path.parent, self._entry.parent, self._directory}
            self._take(folder / name.decode() for name in set(_INCLUDE.findall(content)) for folder in folders)

    def _follow_python(self, path: Path, source: bytes) -> None:
        mentions = mentions_of(source)
        self._strings |= mentions.strings
        self._starts |= set(path.parents[: mentions.climbs])
        self._imports_by_name |= mentions.imports_by_name
        self._absolute_imports |= {each.parts for each in mentions.imports if not each.level}
        self._take(file for each in mentions.imports if each.level for file in _imported_relatively(path, each))

    def _imported_absolutely(self) -> Iterator[Path]:
        # A kernel may put any folder that it can name on sys.path.
        folders = {self._entry.parent, self._directory, *self._starts, *self.folders}
        names = set(self._absolute_imports)
        if self._imports_by_name:
            names |= {(*text.strip(".").split("."), "*") for text in self._strings if re.fullmatch(r"[\w.]+", text)}
            yield from (file for each in (self._entry.parent, self._directory) for file in _modules_in(each))
        for parts in names:
            files = [file for folder in folders for file in _module_files(folder, parts)]
            if depth := package_depth(parts, self._directory):
                files += [self._directory / "__init__.py", *_module_files(self._directory, parts[depth:])]
            if files and not is_installed(parts[0]):
                yield from files

    def _named_by_strings(self) -> Iterator[Path]:
        for text in self._strings:
            # A path from the working folder is opened where it is, but an edit to it must still count.
            if text.endswith(_CODE_SUFFIXES) and (path := Path(text).absolute()).is_relative_to(self._directory):
                yield path
        if not self._starts:
            return
        endings = (*_CODE_SUFFIXES, *(found[0] for text in self._strings if (found := _ENDING.search(text))))
        near = [file for each in self._starts if each.is_relative_to(self._directory) for file in each.iterdir()]
        for file in (*near, *self._tree(self._entry.parent)):
            if file.name.endswith(endings) and _is_source(file):
                yield file
        for start in self._starts:
            for text in self._strings:
                path = Path(os.path.normpath(start / text.lstrip("/")))
                if not os.path.isdir(path):  # noqa: PTH112
                    yield path
                elif not any(each.is_relative_to(path) for each in (self._entry, *self._starts)):
                    self.folders.add(path)
                    yield from self._tree(path)

    def _tree(self, top: Path) -> list[Path]:
        files: list[Path] = []
        for folder, subfolders, names in os.walk(top):
            if any(name in names for name in _NOT_SOURCE) and folder != str(self._entry.parent):
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if _is_source(Path(name))]
            files += filter(_is_source, (Path(folder, name) for name in names))
            if len(files) > MAX_FILES:
                break
        return files


def _is_source(path: Path) -> bool:
    """Another Python kernel is a part of this one only if it is named or imported."""
    is_kernel = IMPLEMENTATION in path.name and path.suffix == ".py"
    return not (path.name.startswith(".") or path.name == "__pycache__" or is_kernel)


def _imported_relatively(path: Path, imported: Import) -> Iterator[Path]:
    for package in path.parents[imported.level - 1 : imported.level]:
        files = list(_module_files(package, imported.parts))
        # A name that is no module can only come from the package itself.
        yield from files or [package / "__init__.py"]


def _module_files(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """The files that Python runs to import a dotted name from a folder. The last parts may name no module."""
    for part in parts:
        if part == "*":
            yield from _modules_in(folder)
        candidates = [folder / part / "__init__.py", *(folder / f"{part}{end}" for end in (".py", *EXTENSION_SUFFIXES))]
        yield from filter(os.path.isfile, candidates)
        if not os.path.isdir(folder := folder / part):  # noqa: PTH112
            return


def _modules_in(folder: Path) -> Iterator[Path]:
    return (file for file in folder.glob("*.py") if _is_source(file) and file.name != "__init__.py")
