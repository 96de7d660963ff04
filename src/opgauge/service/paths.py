"""This module takes the server's folders out of messages, which quote tracebacks, compilers and the system."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opgauge.kernels.snapshot import cache_folder

_NAME = r"[\w.+@~%-]+"
# Where a path can start: not within a word, a relative path or an expression, unless after a compiler's flag.
_START = r"(?:(?<![\w.)\]*/])|(?<=-[IL])|(?<=file://))"
_FOLDERS = re.compile(rf"{_START}/(?:{_NAME}/)+")
# A long message has lost its middle, which may leave the end of a path after the dots.
_CUT_FOLDERS = re.compile(rf"(?<= \.\.\. )(?:{_NAME}/)+")


class PathFilter:
    """It leaves only the last name of an absolute path, or the part below site-packages for a module.

    `sources` are files of the server's. Their folders are found even if they have a space in the name, as are Python's,
    the home folder and the temporary one.
    """

    def __init__(self, sources: Iterable[str] = ()) -> None:
        # `python -m` puts the working folder on the path, and what lies below that is not all modules.
        packages = {str(path) for path in map(Path, sys.path) if path.is_absolute() and path != Path.cwd()}
        folders = [sys.prefix, Path.home(), Path.cwd(), tempfile.gettempdir(), cache_folder()]
        folders += [Path(source).parent for source in sources if source.startswith("/")]
        self._packages = re.compile(f"{_START}(?:{_any_of(packages)})/")
        self._known = re.compile(rf"{_START}(?:{_any_of(map(str, folders))})(?![\w.-])/?(?:{_NAME}/)*")

    def apply(self, value: Any) -> Any:
        """Filters a text, or every text in a list or a dictionary."""
        if isinstance(value, dict):
            return {key: self.apply(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.apply, value))
        if isinstance(value, str) and "/" in value:
            for pattern in (self._packages, self._known, _FOLDERS, _CUT_FOLDERS):
                value = pattern.sub("", value)
        return value


def _any_of(folders: Iterable[str]) -> str:
    """A pattern that prefers the longest. The root is left out, since it would match the start of every path."""
    return "|".join(map(re.escape, sorted(set(folders) - {"", "/"}, key=len, reverse=True)))
