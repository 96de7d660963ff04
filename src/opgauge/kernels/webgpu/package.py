"""A package as it is judged: its manifest and its templates, read from a snapshot and checked against each other."""

import posixpath
import re
from functools import lru_cache
from pathlib import Path

from opgauge.cases.packages import MANIFEST
from opgauge.kernels.webgpu.bindings import resolve_bindings
from opgauge.kernels.webgpu.manifest import read_manifest
from opgauge.records.errors import OpgaugeError
from opgauge.records.json_files import parse_json
from opgauge.records.kernel import Snapshot

MAX_INCLUDED_CHARACTERS = 500_000
_INCLUDE = re.compile(r"""(^[ \t]*)?\{%\s*include\s+["']([^"'\n]+)["']\s*%\}([ \t]*\n)?""", re.MULTILINE)


class PackageError(Exception):
    """The error for a call that a package takes but cannot plan, through a fault in its manifest or a template."""


class Package:
    """A package's manifest and templates. Creating one raises OpgaugeError, which names the file and the fault."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._folder, self._files = Path(snapshot.origin), dict(snapshot.files)
        # Each shader's template, with its includes in place.
        self.templates: dict[str, str] = {}
        self._includes: dict[str, set[str]] = {}
        try:
            self.manifest = read_manifest(parse_json(self._text(MANIFEST), self._folder / MANIFEST))
            self._read_passes()
        except ValueError as error:
            raise OpgaugeError(f"{self._folder / MANIFEST}: {error}") from None
        except RecursionError:
            raise OpgaugeError(f"{self._folder / MANIFEST}: it is nested too deeply, or its includes are") from None

    def files_of(self, shader: str) -> set[str]:
        """A shader's template, and all that it includes."""
        return {shader, *self._includes.get(posixpath.normpath(shader), ())}

    def _read_passes(self) -> None:
        for variant in self.manifest.variants:
            for step in variant.shader_passes():
                try:
                    resolve_bindings(self.manifest, variant, step)
                    self.templates[step.shader] = self._template(posixpath.normpath(step.shader), ())
                except ValueError as error:
                    raise ValueError(f"variant `{variant.id}`, pass `{step.id or step.shader}`: {error}") from None

    def _template(self, name: str, including: tuple[str, ...]) -> str:
        """An include is pasted as text, so it shares the variables and macros of the file that has it."""
        if name in including:
            raise ValueError(f"{name} includes itself")
        if name in self.templates:
            return self.templates[name]
        size = len(text := self._text(name))

        def paste(found: re.Match[str]) -> str:
            nonlocal size
            start = posixpath.dirname(name) if found[2].startswith(".") else ""
            included = posixpath.normpath(posixpath.join(start, found[2]))
            pasted = self._template(included, (*including, name))
            self._includes.setdefault(name, set()).update(self.files_of(included))
            if (size := size + len(pasted)) > MAX_INCLUDED_CHARACTERS:
                raise ValueError(f"with its includes, {name} is past {MAX_INCLUDED_CHARACTERS:,} characters")
            return pasted if found[1] is not None and found[3] else f"{found[1] or ''}{pasted}{found[3] or ''}"

        self.templates[name] = _INCLUDE.sub(paste, text)
        return self.templates[name]

    def _text(self, name: str) -> str:
        if name not in self._files:
            raise ValueError(f"the package has no template {name}")
        try:
            return self._files[name].decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise OpgaugeError(f"{self._folder / name}: not UTF-8 text: save it as UTF-8") from None


package_of = lru_cache(maxsize=16)(Package)
