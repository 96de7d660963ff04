"""What a Python file says about other files, read from its syntax without running it."""

import ast
import sys
import warnings
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import PurePath
from typing import NamedTuple

_OWN_LOCATION = frozenset({"__file__", "__path__", "__spec__", "getfile", "getsourcefile"})
_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "spec_from_file_location", "run_path", "iter_modules"})
_LONGEST_PATH = 255


class Import(NamedTuple):
    """One imported name. `from ..a import b` has level 2 and the parts ("a", "b")."""

    level: int
    parts: tuple[str, ...]


class Mentions(NamedTuple):
    """The imports of one file, and the signs that it reaches other files in ways that no import statement shows."""

    imports: frozenset[Import] = frozenset()
    # Its strings, any of which may be a path or a part of one.
    strings: frozenset[str] = frozenset()
    # If it asks where it is: at most how many folders it goes up from there. Its own folder is one.
    climbs: int = 0
    imports_by_name: bool = False


@lru_cache(maxsize=256)
def mentions_of(source: bytes) -> Mentions:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # It loads nothing. The worker reports the error when it imports the file.
        return Mentions()
    imports, strings, names, climbs = set(), set(), set(), 0
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                imports |= {Import(0, tuple(alias.name.split("."))) for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases, level=level):
                imports |= {Import(level, (*(module.split(".") if module else ()), each.name)) for each in aliases}
            case ast.Constant(value=str(text)):
                if text.isprintable() and 0 < len(text.encode()) <= _LONGEST_PATH:
                    strings.add(text)
                    climbs += PurePath(text).parts.count("..")
            case ast.Name(id=name) | ast.Attribute(attr=name):
                names.add(name)
                climbs += name in ("parent", "dirname", "pardir")
            case ast.Subscript(value=ast.Attribute(attr="parents"), slice=ast.Constant(value=int(index))):
                climbs += index + 1
    climbs = max(climbs, 1) if names & _OWN_LOCATION else 0
    return Mentions(frozenset(imports), frozenset(strings), climbs, bool(names & _IMPORTS_BY_NAME))


def is_installed(module: str) -> bool:
    """Whether Python or an installed package has this top-level name. Folders such as `select/` must not hide it."""
    installed = [folder for folder in sys.path if PurePath(folder).name in ("site-packages", "dist-packages")]
    return module in sys.stdlib_module_names or PathFinder.find_spec(module, installed) is not None


def package_depth(parts: tuple[str, ...], directory: PurePath) -> int:
    """How many leading parts of an import name the kernel directory itself: 1 for `kernels.common` in `kernels/`."""
    return next((depth for depth in range(len(parts), 0, -1) if directory.parts[-depth:] == parts[:depth]), 0)
